"""Whether the launch scan's time follows the number of files: each shape of project beside its plain twin."""

from __future__ import annotations

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

FILES = 800
SOURCE = """#include <torch/extension.h>
{prefix}void {name}(float* out{more}) {{ fill<<<1, 32>>>(out); }}
void run_{number}(float* out) {{ {name}(out); }}
"""
SHAPES = {
    "one name": ("", ""),
    "one static name": ("static ", ""),
    "one name, a default": ("", ", int n = 1"),
}


def cpu_seconds(folder: Path, *arguments: str) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run([sys.executable, "-m", *arguments], cwd=folder, capture_output=True, text=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if f"{FILES} CUDA files scanned" not in done.stdout:
        raise SystemExit(done.stdout[-2000:] + done.stderr)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def project(folder: Path, name: str, prefix: str = "", more: str = "") -> Path:
    (folder / "csrc").mkdir(parents=True)
    (folder / "tests").mkdir()
    (folder / "pytest.ini").write_text("[pytest]\ntestpaths = tests\ngpucheck_cuda_paths = csrc\n")
    for number in range(FILES):
        text = SOURCE.format(name=name.format(number), number=number, prefix=prefix, more=more)
        (folder / f"csrc/op_{number}.cu").write_text(text)
    return folder


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        plain = project(Path(scratch, "plain"), "launch_{}")
        usual = cpu_seconds(plain, "pytest_gpucheck", "scan")
        for title, shape in SHAPES.items():
            seconds = cpu_seconds(project(Path(scratch, title), "launch", *shape), "pytest_gpucheck", "scan")
            print(f"{title:22}{seconds:6.2f} s{seconds / usual:6.2f} times a name for each file")
        command = "pytest", "--gpucheck", "--gpucheck-checks=launches", "--tb=no"
        named, listed = cpu_seconds(plain, *command, "csrc"), cpu_seconds(plain, *command)
        print(
            f"{'gpucheck_cuda_paths':22}{listed:6.2f} s{listed / named:6.2f} times the folder as an argument"
        )


if __name__ == "__main__":
    main()
