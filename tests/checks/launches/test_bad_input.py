"""Files as people save them, files that cannot be scanned, and arbitrary text."""

import codecs
import os
import random
import re

import pytest
from cuda_projects import CASES, TORCH, labels, places, scan_text, scanner_of, write_files

from pytest_gpucheck.api.text import MAX_BYTES
from pytest_gpucheck.checks.launches.reading import lexer

LAUNCH = "k<<<1, 1, 0, s>>>();"
SAMPLE = (CASES / "fixes" / "layouts.cu").read_text()
FIXED = (CASES / "fixes" / "layouts.fixed").read_text()


def commented(text, words):
    return text.replace("A comment stays with its line.", words)


SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-8 with a mark": lambda text: commented(text, "größer \u2028 🚀").encode("utf-8-sig"),
    "utf-16-le": lambda text: codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le"),
    "utf-32": lambda text: codecs.BOM_UTF32_LE + text.encode("utf-32-le"),
    "latin-1": lambda text: commented(text, "déjà \x85 prêt \x0c").encode("latin-1"),
    "gbk": lambda text: commented(text, "启动内核").encode("gbk"),
    "no final newline": lambda text: text.rstrip().encode(),
    "a final ctrl-z": lambda text: text.encode() + b"\x1a",
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_saved_forms_get_the_same_findings_and_keep_their_form(tmp_path, save):
    clean, scan = scan_text(tmp_path, SAMPLE), scan_text(tmp_path, save(SAMPLE))
    assert places(scan) == places(clean) != []
    assert scan.fixed(scan.fixes_for(scan.findings)).encode(scan.file.text.encoding) == save(FIXED)


def test_big_endian_utf_16_is_scanned_and_not_fixed(tmp_path):
    scan = scan_text(tmp_path, codecs.BOM_UTF16_BE + commented(SAMPLE, "启动 🚀").encode("utf-16-be"))
    assert places(scan) == places(scan_text(tmp_path, SAMPLE))
    assert scan.fixes == {}
    assert "cannot be written back" in scan.findings[0].fix


def test_mixed_line_ends_stay_mixed(tmp_path):
    scan = scan_text(tmp_path, f"{TORCH}void f() {{\r\n  {LAUNCH}\r\n  {LAUNCH}\n}}")
    check = "  C10_CUDA_KERNEL_LAUNCH_CHECK();"
    assert scan.fixed(scan.fixes_for(scan.findings)).endswith(
        f"{LAUNCH}\r\n{check}\r\n  {LAUNCH}\n{check}\n}}"
    )


DOUBLING = "".join(f"#define M{n + 1} M{n} M{n}\n" for n in range(20))
MACRO_CHAIN = "".join(f"#define M{n + 1} M{n}; work()\n" for n in range(40))
CALL_CHAIN = "".join(f"void f{n + 1}() {{ f{n}(); }}\n" for n in range(40))
REFUSED = {
    "binary": (bytes(range(256)) * 8, "binary"),
    "utf-16 with no mark": (LAUNCH.encode("utf-16-le"), "UTF-16 with no byte order mark"),
    "truncated utf-16": (LAUNCH.encode("utf-16")[:-1], "truncated UTF-16"),
    "too large": (b" " * (MAX_BYTES + 1), "limit of 8 MiB"),
    "deep braces": ("void f() " + "{" * 5000 + LAUNCH + "}" * 5000, "limit of 200 levels"),
    "deep parentheses": (f"void f() {{ {'(' * 5000}0{')' * 5000}; {LAUNCH} }}", "limit of 200 levels"),
    "deep conditions": (f"void f() {{ {'if (x) ' * 5000} {LAUNCH} }}", "limit of 200 levels"),
    "deep #if": ("#if A\n" * 5000 + LAUNCH + "\n#endif" * 5000, "limit of 200 levels"),
    "truncated": (f"void f() {{ {LAUNCH}", "braces do not balance"),
    "unclosed parenthesis": (f"void f() {{ g(; {LAUNCH} }}", "brackets do not balance"),
    "unclosed #if": (f"#if A\nvoid f() {{ {LAUNCH} }}", "no #endif"),
    "stray #endif": (f"void f() {{ {LAUNCH} }}\n#endif", "no #if"),
    "merge conflict": ("void f() {\n<<<<<<< HEAD\na();\n=======\nb();\n>>>>>>> main\n}", "has no `>>>`"),
    "doubling macros": (f"#define M0 {LAUNCH}\n{DOUBLING}void f() {{ M20 }}", "100,000 tokens"),
    "many definitions": (
        "".join(f"#if A{n}\n#define M use(cudaGetLastError(), {n})\n#endif\n" for n in range(33))
        + f"void f() {{ {LAUNCH} M; }}",
        "limit of 32 definitions",
    ),
    "deep macros": (f"#define M0 {LAUNCH}\n{MACRO_CHAIN}void f() {{ M40; }}", "limit of 32 levels"),
    "deep calls": (f"void f0() {{ {LAUNCH} }}\n{CALL_CHAIN}", "limit of 32 levels"),
    "a later arm": ("void f() {\n#if A\nwork(\n#else\nk<<<1, 1>>>(\n#endif\n1); }", "later arm of an #if"),
}


@pytest.mark.parametrize(("content", "cause"), REFUSED.values(), ids=REFUSED)
def test_what_cannot_be_judged_is_named_and_gets_no_finding(tmp_path, content, cause):
    scan = scan_text(tmp_path, content)
    [reason] = scan.skipped
    assert "op.cu" in reason
    assert cause in reason
    assert scan.findings == []


def test_nesting_within_the_limit_is_judged(tmp_path):
    scan = scan_text(tmp_path, "void f() {" + "g([&] { if (x) " * 95 + LAUNCH + "});" * 95 + "}")
    assert (places(scan), scan.skipped) == ([("unchecked-launch", 1)], [])


def test_one_unreadable_function_does_not_cost_the_others(tmp_path):
    scan = scan_text(tmp_path, f"void f() {{ g(; {LAUNCH} }}\nvoid h() {{ {LAUNCH} }}")
    assert places(scan) == [("unchecked-launch", 2)]
    assert scan.skipped == ["the launch at op.cu:1 in `f` was skipped: its brackets do not balance"]


def test_an_unreadable_caller_raises_no_false_alarm(tmp_path):
    write_files(tmp_path, {"caller.cpp": "void g() { f(); C10_CUDA_KERNEL_LAUNCH_CHECK();"})
    scan = scan_text(tmp_path, f"void f() {{ {LAUNCH} }}")
    assert scan.findings == []
    assert "caller.cpp" in scan.skipped[0]


def test_an_unreadable_header_is_named_beside_the_findings(tmp_path):
    write_files(tmp_path, {"checks.h": b"\0\1"})
    scan = scan_text(tmp_path, f'#include "checks.h"\nvoid f() {{ {LAUNCH} AFTER(); }}')
    assert places(scan) == [("unchecked-launch", 2)]
    assert scan.skipped[0].startswith("checks.h, which op.cu includes, was skipped: it is binary")


def test_pipes_and_broken_links_are_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe.cu")
    (tmp_path / "link.cu").symlink_to("gone.cu")
    scanner = scanner_of(tmp_path)
    assert scanner.scan(tmp_path / "pipe.cu").skipped == ["pipe.cu was skipped: it is not a regular file"]
    assert "link.cu was skipped: it cannot be read" in scanner.scan(tmp_path / "link.cu").skipped[0]


PIECES = [
    *[
        "<<<",
        ">>>",
        "<<",
        ">>",
        "<",
        ">",
        "(",
        ")",
        "{",
        "}",
        "[",
        "]",
        ";",
        ",",
        ":",
        "::",
        "?",
        "=",
        "&",
        "*",
        ".",
        "->",
        "...",
        "#",
        "##",
        "\\",
        "'",
        '"',
        'R"(',
        ')"',
        "//",
        "/*",
        "*/",
        "0",
        "1'0",
        "é",
        "\x01",
        "\r",
    ],
    *[
        "if",
        "else",
        "for",
        "while",
        "do",
        "switch",
        "case",
        "default",
        "return",
        "break",
        "goto",
        "try",
        "catch",
        "throw",
        "operator",
        "struct",
    ],
    *[
        "k",
        "M",
        "s",
        "e",
        "auto",
        "void",
        "namespace",
        "template",
        "cudaGetLastError()",
        "cudaLaunchKernel(",
        "__VA_ARGS__",
    ],
    *(
        f"\n#{line}\n"
        for line in ("if 0", "ifdef A", "elif B", "else", "endif", "undef M", "include <ATen/A.h>")
    ),
    *(
        "\n",
        "\\\n",
        "\n#define M ",
        "\n#define M(a, ...) ",
        "k<<<1, 1>>>();",
        "// gpucheck: ignore\n",
        "[&] {",
        "()",
    ),
]
LINES = [
    line
    for path in sorted(CASES.rglob("*.cu"))
    if labels(path)
    for line in path.read_text("latin-1").split("\n")
]


def random_source(rng):
    """Loose pieces, or real lines with a few tokens changed."""
    if rng.random() < 0.3:
        return (
            TORCH + "void f() {" + " ".join(rng.choices(PIECES, k=rng.randint(1, 12))) + " k<<<1, 1>>>(); }"
        )
    whole = [
        line for line in rng.choices(LINES, k=12) if line.count("{") == line.count("}") and "\0" not in line
    ]
    parts = re.findall(
        r"\w+|<<<|>>>|\s+|.", "\n".join(line for line in whole if not line.startswith(("#if", "#e")))
    )
    for _ in range(rng.randint(0, 4)):
        at = rng.randint(0, len(parts))
        parts[at : at + rng.randint(0, 2)] = rng.choices(PIECES, k=rng.randint(0, 1))
    return TORCH + "".join(parts)


def test_fuzzed_sources_never_crash_the_scan_or_the_fix(tmp_path):
    with_findings = 0
    for seed in range(int(os.environ.get("FUZZ_ROUNDS", "800"))):
        source = random_source(random.Random(seed))
        assert len(lexer.code_of(source)) == len(source)
        scan = scan_text(tmp_path, source)
        assert all(1 <= line <= len(re.findall(r"\r\n?|\n", source)) + 1 for _, line in places(scan))
        if fixes := scan.fixes_for(scan.findings):
            with_findings += 1
            assert scan_text(tmp_path, scan.fixed(fixes)).launches == scan.launches
    assert with_findings > 50
