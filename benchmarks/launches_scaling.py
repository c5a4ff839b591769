"""Shows that the launch scan takes linear time: python benchmarks/launches_scaling.py

Each shape of file is scanned, and its fixes made, at about 20 kB (a usual CUDA file) and at ten times that.
Linear time gives a ratio near 10, quadratic time one near 100. The figures are CPU time.
"""

import gc
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from pytest_gpucheck.checks.launches.scanner import Scanner

USUAL_SIZE = 20_000
CHECK = "C10_CUDA_KERNEL_LAUNCH_CHECK();\n"
LAUNCH = "k<<<grid, block, 0, stream>>>(out, n);\n"

# What comes first, the part that repeats with its number as `@`, and what comes last.
SHAPES = {
    "checked functions": ("", f"void f@(int n) {{\n{LAUNCH}{CHECK}}}\n", ""),
    "unchecked functions": ("", "void f@(int n) {\nif (n)\nk<<<n, 32>>>(n);\n}\n", ""),
    "helpers and callers": ("", f"static void h@() {{ {LAUNCH}}}\nvoid f@() {{ h@(); {CHECK}}}\n", ""),
    "one helper, many callers": (f"static void h() {{ {LAUNCH}}}\n", f"void f@() {{ h(); {CHECK}}}\n", ""),
    "overloads": ("", f"template <> void h<@>() {{ {LAUNCH}}}\nvoid f@() {{ h<@>(); {CHECK}}}\n", ""),
    "macros": ("", f"#define M@ {LAUNCH}void f@() {{ M@ {CHECK}}}\n", ""),
    "one macro, many uses": (f"#define M {LAUNCH}", f"void f@() {{ M {CHECK}}}\n", ""),
    "one macro, redefined": ("", f"#define M {LAUNCH}void f@() {{ M {CHECK}}}\n#undef M\n", ""),
    "launches in a row": ("void f() {\n", LAUNCH, "}\n"),
    "separate conditions": ("void f() {\n", f"if (n == @) {LAUNCH}", f"{CHECK}}}\n"),
    "conditions, no check": ("void f() {\n", f"if (n == @) {LAUNCH}", "}\n"),
    "conditions that return": (
        "void f() {\n",
        f"if (n == @) {{ {LAUNCH} if (x) throw 1; }}\n",
        f"{CHECK}}}\n",
    ),
    "conditions in a loop": ("void f() { for (;;) {\n", f"if (n == @) {LAUNCH}", "} }\n"),
    "else-if chain": ("void f() {\n", f"if (n == @) {LAUNCH} else ", f"return;\n{CHECK}}}\n"),
    "switch": ("void f() { switch (n) {\n", f"case @: {LAUNCH} break;\n", f"}}\n{CHECK}}}\n"),
    "#if groups": ("void f() {\n", f"#if N == @\n{LAUNCH}#endif\n", f"{CHECK}}}\n"),
    "stored statuses": ("void f() {\n", f"{LAUNCH}auto e@ = cudaGetLastError();\n", "}\n"),
    "default stream in a local": ("void f() { cudaStream_t stream = 0;\n", f"{LAUNCH}{CHECK}", "}\n"),
    "ignore comments": ("void f() {\n", f"// gpucheck: ignore\n{LAUNCH}", "}\n"),
    "one long line": ("void f() {", "k<<<1, 32>>>(@); /* gpucheck */ ", "}"),
    "a table": (f"void f() {{ {LAUNCH} int t[] = {{", "a < @, ", "}; }\n"),
    "unclosed quotes": (f"void f() {{ {LAUNCH}}}\n", '"\\" \'\\\' R"x ', "\n"),
    "unclosed comments": (f"void f() {{ {LAUNCH}}}\n", "/* @ ", "\n"),
    "chevrons": ("void f() {\n", "<<< @ ", ";}\n"),
    "hashes": (f"void f() {{ {LAUNCH}}}\n", "x # ", "\n"),
    "braces": (f"void f() {{ {LAUNCH}}}\n", "a{@}, ", "b{0} {}\n"),
}


def source(shape: tuple[str, str, str], size: int) -> str:
    first, repeated, last = shape
    middle = "".join(repeated.replace("@", str(n)) for n in range(size // len(repeated)))
    return f"#include <ATen/ATen.h>\n{first}{middle}{last}"


def scan(path: Path) -> int:
    result = Scanner(path.parent, [path]).scan(path)
    result.fixed(result.fixes_for(result.findings))
    return len(result.skipped)


def least_time(work: Callable[[Path], int], path: Path, rounds: int) -> tuple[float, int]:
    times = []
    for _ in range(rounds):
        gc.collect()
        start = time.process_time()
        skipped = work(path)
        times.append(time.process_time() - start)
    return min(times), skipped


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "op.cu")
        for name, shape in SHAPES.items():
            path.write_text(source(shape, USUAL_SIZE))
            small, _ = least_time(scan, path, rounds=3)
            path.write_text(source(shape, 10 * USUAL_SIZE))
            large, skipped = least_time(scan, path, rounds=1)
            note = "  (refused)" * bool(skipped)
            print(f"{name:28}{small:7.3f} s{large:8.3f} s{large / small:6.1f} times{note}", flush=True)


if __name__ == "__main__":
    main()
