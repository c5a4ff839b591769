"""Each line with `expect: RULE` gets that finding, and no other line gets any. The labels are a model's."""

import functools

import pytest
from cuda_projects import CASES, labels, places, scan_text, scanner_of, write_files

from pytest_gpucheck.checks.launches.reading.folders import files_to_scan

shared_scanner = functools.cache(scanner_of)
FILES = [(CASES / name, path) for name in ("basics", "idioms") for path in files_to_scan([CASES / name], ())]


@pytest.mark.parametrize(("project", "path"), FILES, ids=[str(path.relative_to(CASES)) for _, path in FILES])
def test_findings_are_as_labelled(project, path):
    scan = shared_scanner(project).scan(path)
    assert sorted(places(scan)) == sorted(labels(path))
    assert scan.skipped == []
    # An xdist worker may get any file first.
    assert scanner_of(project).scan(path).findings == scan.findings


STEP = "step<float><<<4, 64, 0, s>>>"
CHECK = "C10_CUDA_KERNEL_LAUNCH_CHECK();"


@pytest.mark.parametrize(
    ("snippet", "lines"),
    [
        # Bare statements: a launch is lost to the next one, with or without other work between them.
        (
            f"{STEP}(a);\n{CHECK}\n{STEP}(a);\n\n{STEP}(a);\n{CHECK}\n{STEP}(a);\nother;\n{STEP}(a);\n{CHECK}\n"
            f"{STEP} (a);\n{CHECK}\n{STEP} ( a , b ) ;\n\n  {CHECK}\n",
            [3, 7],
        ),
        # Macros that nothing uses, each with its check on a continued line.
        (
            f"#define A(x) {STEP} ( x ) ; \\\n {CHECK}\n\n"
            f"#define B(T) \\\n k<T> \\\n <<<1, 2>>>( \\\n a); \\\n {CHECK}\n",
            [],
        ),
    ],
)
def test_snippets_like_those_of_pytorchs_own_check(tmp_path, snippet, lines):
    assert places(scan_text(tmp_path, snippet)) == [("unchecked-launch", line) for line in lines]


@pytest.mark.parametrize(
    ("file", "function", "explanation"),
    [
        (
            "wrappers.cu",
            "empty_in_release_builds",
            "`CHECK_KERNEL_LAUNCH` as defined at project_checks.cuh:23",
        ),
        ("idioms.cu", "only_synchronized", "cudaDeviceSynchronize does not return the error"),
    ],
)
def test_what_looks_like_a_check_is_explained(file, function, explanation):
    findings = shared_scanner(CASES / "basics").scan(CASES / "basics" / file).findings
    assert [f.location.function for f in findings if explanation in f.why] == [function]


def test_a_listed_name_counts_whatever_its_definition(tmp_path):
    source = "#define DONE(stream)\nvoid f() { k<<<1, 1>>>(); DONE(s); }"
    assert places(scan_text(tmp_path, source)) == [("unchecked-launch", 2)]
    assert places(scan_text(tmp_path, source, check_names=["DONE"])) == []


def test_a_name_that_many_files_define_means_the_one_in_view(tmp_path):
    launcher = "void launch(int n) { k<<<1, 1>>>(); }\n"
    files = {f"op_{n}.cu": f"{launcher}void run() {{ launch(1); {CHECK * (n != 7)} }}" for n in range(20)}
    files |= {
        "shared.cuh": launcher.replace("void", "inline void"),
        "user.cu": '#include "shared.cuh"\nvoid run() { launch(1); ' + CHECK + " }",
        "wide.cu": "void launch(int n, int m) { k<<<1, 1>>>(); }",
        "wide_user.cpp": "void launch(int, int);\nvoid run() { launch(1, 2); " + CHECK + " }",
    }
    write_files(tmp_path, files)
    scanner = scanner_of(tmp_path)
    assert [name for name in files if scanner.scan(tmp_path / name).findings] == ["op_7.cu"]
