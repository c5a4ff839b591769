import json

import pytest
from cuda_projects import CASES, TORCH, labels, write_files
from harness import run_pytest

BAD = "void f() {\n  k<<<1, 1>>>();\n}\n"
GOOD = "int f() {\n  k<<<1, 1>>>();\n  return cudaGetLastError();\n}\n"
# Loading every installed plugin would take most of each run's time.
ONLY_OURS = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "pytest_gpucheck.plugin"}


def scan(folder, *arguments):
    return run_pytest(folder, "--gpucheck", "--gpucheck-checks=launches", *arguments, env=ONLY_OURS)


def failed(outcome):
    return sorted({finding["nodeid"].removesuffix("::launches") for finding in outcome.findings()})


def left_out(outcome):
    return [entry["nodeid"] for entry in outcome.report["unchecked"]]


@pytest.fixture
def project(tmp_path):
    write_files(
        tmp_path,
        {
            "pytest.ini": "[pytest]\ntestpaths = tests\n"
            "gpucheck_cuda_paths = csrc, tests # ours\n  'more src/*'\n",
            "tests/test_plain.py": "import sys\ndef test_no_torch(): assert 'torch' not in sys.modules\n",
            "tests/inside.cu": BAD,
            "csrc/bad.cu": BAD,
            "csrc/good.cuh": GOOD,
            "csrc/launch.h": BAD,
            "csrc/test_not_collected.py": "assert False",
            "csrc/vendor/theirs.cu": BAD,
            "csrc/build/generated.cu": BAD,
            "more src/ops/far.cu": BAD,
            "elsewhere/unlisted.cu": BAD,
        },
    )
    return tmp_path


EVERY_BAD_FILE = ["csrc/bad.cu", "csrc/vendor/theirs.cu", "more src/ops/far.cu", "tests/inside.cu"]


def test_the_labelled_project():
    folder = CASES / "basics"
    outcome = scan(folder, ".")
    wanted = {(p.relative_to(folder).as_posix(), *x) for p in folder.rglob("*.cu*") for x in labels(p)}
    assert {(f["path"], f["rule"], f["line"]) for f in outcome.findings()} == wanted
    assert len(outcome.report["silenced"]) == 3
    assert "unused" not in outcome.output
    assert "launches: 21 CUDA files scanned, with 68 launches" in outcome.output


def test_each_file_is_an_item_and_no_torch_is_imported(project):
    outcome = scan(project, "-v")
    assert (outcome.exit_code, failed(outcome)) == (1, EVERY_BAD_FILE)
    assert "csrc/good.cuh::launches PASSED" in outcome.output
    assert "4 failed, 2 passed" in outcome.output
    assert left_out(outcome) == ["csrc/build/generated.cu", "csrc/launch.h", "elsewhere/"]


def test_selection(project):
    assert failed(scan(project, "-k", "far or inside", "--ignore=more src")) == ["tests/inside.cu"]
    assert failed(scan(project, "--ignore-glob=*/vendor", "--deselect=csrc/bad.cu")) == EVERY_BAD_FILE[2:]
    named = scan(project, "csrc/bad.cu::launches", "csrc/launch.h")
    assert failed(named) == ["csrc/bad.cu", "csrc/launch.h"]
    assert "gpucheck_cuda_paths applies only when no path is given" in named.output
    assert left_out(named) == []


def test_last_failed_and_junit(project, pytester, monkeypatch):
    monkeypatch.chdir(project)
    for name, value in ONLY_OURS.items():
        monkeypatch.setenv(name, value)
    options = "--gpucheck", "--gpucheck-checks=launches"
    pytester.runpytest_subprocess(*options, "--junitxml=junit.xml").assert_outcomes(failed=4, passed=2)
    assert "unchecked-launch: csrc/bad.cu:2 launches `k`" in (project / "junit.xml").read_text()
    (project / "csrc/bad.cu").write_text(GOOD)
    pytester.runpytest_subprocess(*options, "--lf").assert_outcomes(failed=3, passed=1)


def test_xdist_gives_the_same_totals(project):
    pytest.importorskip("xdist")
    outcome = scan(project, "-pxdist.plugin", "-n2")
    assert failed(outcome) == EVERY_BAD_FILE
    assert left_out(outcome) == ["csrc/build/generated.cu", "csrc/launch.h", "elsewhere/"]
    assert "launches: 5 CUDA files scanned, with 5 launches" in outcome.output


@pytest.mark.parametrize("off", ["--no-gpucheck", "--gpucheck-checks=-all"])
def test_switched_off_it_collects_nothing(project, off):
    outcome = scan(project, off)
    assert outcome.exit_code == 0
    assert "collected 1 item" in outcome.output


def test_a_missing_folder_is_a_usage_error(project):
    outcome = scan(project, "-o", "gpucheck_cuda_paths=crsc")
    assert outcome.exit_code == pytest.ExitCode.USAGE_ERROR
    assert "gpucheck_cuda_paths: there is no 'crsc'" in outcome.output


def test_launches_outside_testpaths_are_not_checked(project):
    (project / "tests/inside.cu").unlink()
    options = "-ogpucheck_cuda_paths=", "--gpucheck-strict"
    outcome = scan(project, *options)
    assert (outcome.exit_code, left_out(outcome)) == (1, ["csrc/", "elsewhere/", "more src/ops/"])
    assert "lies outside testpaths: list it in gpucheck_cuda_paths" in outcome.output
    assert scan(project, *options, "-onorecursedirs=csrc elsewhere", "--ignore=more src").exit_code == 0


def test_files_outside_the_root_directory_have_names_of_their_own(tmp_path):
    ini = "[pytest]\ngpucheck_cuda_paths = ../csrc"
    write_files(tmp_path, {"python/pytest.ini": ini, "csrc/a/op.cu": BAD, "csrc/b/op.cu": GOOD})
    for paths in ((), ("../csrc/a/op.cu", "../csrc/b")):
        outcome = scan(tmp_path / "python", "-cpytest.ini", *paths)
        assert outcome.report["checked"] == ["../csrc/a/op.cu::launches", "../csrc/b/op.cu::launches"]
        assert failed(outcome) == ["../csrc/a/op.cu"]


def test_what_was_not_judged_never_looks_clean(tmp_path):
    fault = (
        "from pytest_gpucheck.checks.launches.scanner import Scanner\n"
        "scan = Scanner.scan\n"
        "Scanner.scan = lambda self, path: 1 / 0 if path.name == 'fault.cu' else scan(self, path)\n"
    )
    write_files(tmp_path, {"binary.cu": b"\0", "fault.cu": GOOD, "good.cu": GOOD, "conftest.py": fault})
    outcome = scan(tmp_path, "--gpucheck-strict")
    assert "1 passed, 2 skipped" in outcome.output
    assert outcome.unchecked("binary.cu::launches")[0].startswith("binary.cu was skipped: it is binary")
    assert "a fault in gpucheck" in outcome.unchecked("fault.cu::launches")[0]
    assert outcome.exit_code == 1


def test_comments_and_the_baseline_serve_pytest_and_the_command_alike(tmp_path, capsys):
    from pytest_gpucheck.cli import main

    comments = (
        "// gpucheck: ignore[unchecked-launch]\nvoid g() { k<<<1, 1>>>(); }\n// gpucheck: ignore stale\n"
    )
    write_files(
        tmp_path, {"pytest.ini": "[pytest]", "old.cu": TORCH + BAD, "quiet.cu": comments.encode("utf-16")}
    )
    first = scan(tmp_path, "--gpucheck-update-baseline")
    assert first.exit_code == 0
    assert [line for line in first.output.split("\n") if "unused" in line] == [
        "unused: the comment at quiet.cu:3 (stale)"
    ]
    write_files(tmp_path, {"old.cu": f"{TORCH}\n\n{BAD}", "new.cu": BAD})
    second = scan(tmp_path)
    assert failed(second) == ["new.cu"]
    assert main(["scan", str(tmp_path), f"--json={tmp_path / 'scan.json'}"]) == 1
    assert "the comment at quiet.cu:3: unused" in capsys.readouterr().out
    report = json.loads((tmp_path / "scan.json").read_text())
    assert (report["findings"], report["silenced"]) == (second.report["findings"], second.report["silenced"])
