import os
import shutil
import subprocess
import sys
from pathlib import Path

import charset_normalizer
import pytest
from cuda_projects import CASES, TORCH, write_files

import pytest_gpucheck
from pytest_gpucheck.cli import main

BAD = f"{TORCH}void f() {{\n  k<<<1, 1, 0, s>>>();\n}}\n"
VENDOR_CHECK = "void f() { k<<<1, 1>>>(); vendor::finish(stream); }\nvoid g() { k<<<1, 1>>>(); DONE; }\n"


@pytest.fixture
def scan(tmp_path, monkeypatch, capsysbinary):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "setup.py").touch()

    def run(*arguments):
        code = main(["scan", *arguments])
        return code, *(stream.decode("latin-1") for stream in capsysbinary.readouterr())

    return run


def test_the_report(scan, tmp_path):
    source = f"""{TORCH}#define START(n) \\
  fill<<<n, 32, 0, s>>>(out);

static void start(int n) {{
  START(n)
}}

void forward(int n, bool last) {{
  start(n);
  if (!last) return;
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}}
"""
    write_files(tmp_path, {"csrc/op.cu": source})
    assert scan() == (
        1,
        """\
unchecked-launch: csrc/op.cu:3 launches `fill`, and a path leaves at line 11 without checking it

  The launch
    csrc/op.cu:3 in START
      3 | fill<<<n, 32, 0, s>>>(out);

  In this use of the macro
    csrc/op.cu:6 in start
      6 | START(n)

  Then `start` returns to this call
    csrc/op.cu:10 in forward
      10 | start(n);

  Then this condition holds, and `forward` returns with no check
    csrc/op.cu:11 in forward
      11 | if (!last) return;

  Why: a launch that cannot start (an empty grid, too many threads) only sets the last error.
       The output then stays unwritten, and the error turns up in some unrelated call, or never.
  Fix: add C10_CUDA_KERNEL_LAUNCH_CHECK(); right after the launch.
       `gpucheck scan --fix` does this.
       A launch with an empty grid, unnoticed so far, will then raise: skip it when there is no work.
  See: gpucheck explain unchecked-launch (docs/launches.md#unchecked-launch)

--fix would fix 1 of 1 finding
launches: 1 CUDA file scanned, with 1 launch
1 file checked, 0 not checked, 1 error
""",
        "",
    )


def test_fix_keeps_modes_and_links_and_changes_nothing_the_second_time(scan, tmp_path):
    write_files(tmp_path, {"op.cu": BAD})
    (tmp_path / "op.cu").chmod(0o750)
    (tmp_path / "link.cu").symlink_to("op.cu")
    code, out, _ = scan("--fix")
    assert (code, out.count("fixed 1 finding in")) == (0, 1)
    assert (tmp_path / "op.cu").read_text().count("LAUNCH_CHECK") == 1
    assert (tmp_path / "link.cu").is_symlink()
    status = (tmp_path / "op.cu").stat()
    assert status.st_mode & 0o777 == 0o750
    assert scan("--fix")[0] == 0
    assert (tmp_path / "op.cu").stat().st_ino == status.st_ino


def test_a_failed_write_loses_nothing(scan, tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    write_files(tmp_path, {"op.cu": BAD, "locked.cu": BAD})
    (tmp_path / "locked.cu").chmod(0o444)
    monkeypatch.setattr(os, "fsync", full_disk)
    code, _, err = scan("--fix")
    assert code == 2
    assert "op.cu was not fixed: No space left on device" in err
    assert "locked.cu was not fixed: it is read-only" in err
    assert {path.name: path.read_text() for path in tmp_path.glob("*.cu*")} == {
        "op.cu": BAD,
        "locked.cu": BAD,
    }


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_diff_is_the_fix_as_a_patch(scan, tmp_path):
    sample = (CASES / "fixes" / "layouts.cu").read_text()
    files = {
        "with space.cu": sample.replace("\n", "\r\n").replace("comment", "déjà").encode("latin-1"),
        "marked.cu": BAD.rstrip().encode("utf-8-sig"),
        "advice.cu": b"void h() { k<<<1, 1>>>(); }",
    }
    write_files(tmp_path, files)
    code, patch, err = scan("--diff")
    assert code == 1
    assert "No automatic fix is safe" in err
    assert {name: (tmp_path / name).read_bytes() for name in files} == files
    assert scan("--fix")[0] == 1
    subprocess.run(
        ["git", "apply", "--reverse"], input=patch.encode("latin-1"), check=True, capture_output=True
    )
    assert {name: (tmp_path / name).read_bytes() for name in files} == files


def test_bad_files_do_not_stop_the_others(scan, tmp_path):
    write_files(tmp_path, {"binary.cu": b"\0", "op.cu": BAD})
    os.mkfifo(tmp_path / "pipe.cu")
    code, out, err = scan("binary.cu", "gone.cu", "pipe.cu", "op.cu")
    assert (code, err) == (2, "gpucheck: there is no file or folder gone.cu\n")
    assert "not checked: binary.cu was skipped: it is binary" in out
    assert "1 file checked, 2 not checked, 1 error" in out
    assert (scan("binary.cu")[0], scan("binary.cu", "--strict")[0]) == (0, 1)


def test_one_file_is_judged_with_the_whole_project(scan, tmp_path, monkeypatch):
    files = {
        "src/op.cu": '#include "checks.h"\nvoid f() { k<<<1, 1>>>(); AFTER; }',
        "include/checks.h": "#define AFTER use(cudaGetLastError())",
        "env/pyvenv.cfg": "",
        "env/checks.h": "#define AFTER",
    }
    write_files(tmp_path, files)
    monkeypatch.chdir("src")
    assert scan("op.cu")[0] == 0


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("pytest.ini", "\ufeff[pytest]\r\nGpuCheck_Launch_Checks = vendor::finish(), DONE  # ours\r\n"),
        ("tox.ini", "[pytest]\ngpucheck_launch_checks =\n  finish\n  DONE\n"),
        ("setup.cfg", "[tool:pytest]\nlog_format = %(message)s\ngpucheck_launch_checks = finish DONE\n"),
        ("pyproject.toml", '[tool.pytest.ini_options]\ngpucheck_launch_checks = "finish, DONE"\n'),
        ("pyproject.toml", '[tool.pytest]\ngpucheck_launch_checks = ["finish", "DONE"]\n'),
        ("pytest.toml", '[pytest]\ngpucheck_severity = ["unchecked-launch = warning"]\n'),
        ("pytest.ini", "[pytest]\ngpucheck_ignore = unchecked-launch csrc/*  # vendored\n"),
        ("pytest.ini", "[pytest]\nnorecursedirs = csrc\n"),
    ],
)
def test_settings_come_from_any_file_that_pytest_reads(scan, tmp_path, name, content):
    write_files(tmp_path, {"csrc/op.cu": VENDOR_CHECK})
    assert "2 errors" in scan()[1]
    write_files(tmp_path, {name: content})
    assert scan()[0] == 0


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("pytest.ini", "[pytest]\ngpucheck_launch_checks = A-B", "'A-B' is not the name of a C++ macro"),
        (
            "pytest.ini",
            "[pytest]\ngpucheck_severity = unchecked-lanuch = off",
            "Did you mean 'unchecked-launch'",
        ),
        ("pytest.ini", "[pytest]\ngpucheck_launch_check = DONE", "Did you mean 'gpucheck_launch_checks'"),
        ("pyproject.toml", "[tool.pytest", "cannot read"),
        ("gpucheck-baseline.json", "{", "not valid JSON"),
    ],
)
def test_a_bad_setting_gets_one_message(scan, tmp_path, name, content, message):
    write_files(tmp_path, {name: content})
    code, out, err = scan()
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err


@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs tomli, which the hook installs")
def test_the_command_needs_neither_pytest_nor_torch(tmp_path):
    """As in pre-commit's environment, where the hook installs only charset-normalizer."""
    write_files(tmp_path, {"op.cu": BAD, "pyproject.toml": ""})
    command = [
        sys.executable,
        "-S",
        "-m",
        "pytest_gpucheck",
        "scan",
        "--fix",
        "--json=a.json",
    ]
    (installed := tmp_path / ".installed").mkdir()
    for package in (pytest_gpucheck, charset_normalizer):
        folder = Path(package.__file__).parent
        (installed / folder.name).symlink_to(folder)
    for compiled in folder.parent.glob("*__mypyc*"):  # Its wheels put this beside the package.
        (installed / compiled.name).symlink_to(compiled)
    environment = {"PYTHONPATH": str(installed), "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "fixed 1 finding in op.cu" in done.stdout


GOOD = "int g() { k<<<1, 1>>>(); return cudaGetLastError(); }"


@pytest.mark.parametrize("name", ["csrc/dist/op.cu", "csrc/build/op.cu", "csrc/host.cpp", "include/launch.h"])
def test_launches_that_the_scan_leaves_out_are_not_checked_until_listed(scan, tmp_path, name):
    outputs = {"build/op.cu": BAD, "csrc/x/build/CMakeCache.txt": "", "csrc/x/build/op.cu": BAD}
    write_files(tmp_path, {name: GOOD, "csrc/main.cu": '#include "launch.h"', **outputs})
    for path in (".", "csrc"):
        code, out, _ = scan("--strict", path)
        assert code == 1 and f"\n  {name}\n" in out and "1 file checked, 1 not checked" in out
    write_files(
        tmp_path, {"pytest.ini": f'[pytest]\ngpucheck_cuda_paths = {name}\ngpucheck_strict = "true"  # why'}
    )
    assert scan()[1].endswith("2 files checked, 0 not checked, 0 errors\n")


def test_a_linked_folder_is_scanned_once(scan, tmp_path):
    write_files(tmp_path, {"shared/op.cu": BAD, "csrc/main.cu": ""})
    (tmp_path / "csrc/link").symlink_to("../shared")
    (tmp_path / "shared/loop").symlink_to(".")
    assert scan("csrc")[1].endswith("2 files checked, 0 not checked, 1 error\n")


def test_a_strict_scan_of_nothing_fails(scan):
    assert (scan()[0], scan("--strict")[0]) == (0, 1)


def test_each_file_is_judged_by_its_own_project(scan, tmp_path):
    ignoring = "[pytest]\ngpucheck_ignore = unchecked-launch op.cu"
    write_files(
        tmp_path, {"old/pytest.ini": ignoring, "old/op.cu": BAD, "new/tox.ini": "[pytest]", "new/op.cu": BAD}
    )
    code, out, _ = scan("old/op.cu", "new/op.cu")
    assert code == 1 and out.startswith("unchecked-launch: new/op.cu:3 ")
    assert out.endswith("2 files checked, 0 not checked, 1 error, 1 silenced\n")
    assert scan("--diff", "old/op.cu", "new/op.cu")[1].startswith("--- a/new/op.cu")


def test_an_option_that_takes_the_first_source_does_not_replace_it(scan, tmp_path):
    write_files(tmp_path, {"a.cu": BAD, "b.cu": BAD})
    assert scan("--json", "a.cu", "b.cu")[0] == 2
    assert (tmp_path / "a.cu").read_text() == BAD
