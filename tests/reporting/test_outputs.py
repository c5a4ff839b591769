"""A report replaces only an earlier one of its kind, and a merge gives the strictest verdict."""

import json
import os
import shutil
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import pytest
from projects import Project

from pytest_gpucheck import Finding, Location
from pytest_gpucheck.api.files import MAX_JSON_BYTES, write_atomically
from pytest_gpucheck.cli import main
from pytest_gpucheck.policy.results import Results
from pytest_gpucheck.reporting import json_report

STORED = Path(__file__).parent / "stored"
KINDS = ["json", "sarif", "html"]
FINDING = Finding("nan", "données", Location("a.py", 3), nodeid="t.py::t")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(STORED / "report-v1.json", "shard.json")


@pytest.mark.parametrize("kind", KINDS)
def test_only_an_earlier_report_of_the_same_kind_is_replaced(kind, capsys):
    Path("made.tmp").touch()
    for name in ("made.tmp", "made.tmp"):
        assert main(["merge", "shard.json", f"--{kind}={name}"]) == 1
        assert Path(name).stat().st_size
    assert main(["merge", "shard.json", *(f"--{one}=all.{one}" for one in KINDS)]) == 1
    shutil.copy(STORED / "baseline-v1.json", "baseline.json")
    shutil.copy("shard.json", "other-shard.json")
    Path("op.cu").write_text("void f();")
    Path("index.html").write_text("<!DOCTYPE html><title>Ours</title>")
    Path("__init__.py").touch()
    os.link("shard.json", "linked.json")
    for path in set(Path().iterdir()) - {Path("made.tmp"), Path(f"all.{kind}")}:
        before = path.read_bytes()
        assert main(["merge", f"--{kind}", str(path), "shard.json"]) == 2
        assert path.read_bytes() == before and path.name in capsys.readouterr().err


@pytest.mark.parametrize("off", [[], ["--gpucheck", "--gpucheck-checks=-all"]], ids=["off", "on"])
def test_pytest_keeps_a_file_that_the_option_took(tmp_path, off):
    project = Project(tmp_path)
    test = project.write("test_it.py", "def test_it(): pass")
    run = project.pytest(*off, "--gpucheck-html", "test_it.py")
    assert run.exit_code == pytest.ExitCode.USAGE_ERROR and "is not an HTML report" in run.output
    assert test.read_text() == "def test_it(): pass"


@pytest.mark.parametrize("path", ["loop", "x" * 300, "shard.json/below"], ids=["loop", "long", "below"])
@pytest.mark.parametrize("option", ["", "--json=", "--update-baseline="])
def test_a_path_that_cannot_be_used_is_named(path, option, capsys):
    Path("loop").symlink_to("loop")
    assert main(["merge", "shard.json", option + path]) == 2
    assert path in capsys.readouterr().err


def test_a_file_past_the_limit_is_refused(capsys):
    Path("model.pt").touch()
    os.truncate("model.pt", MAX_JSON_BYTES + 1)
    assert main(["merge", "model.pt"]) == 2
    assert "model.pt is larger than the limit of 256 MiB" in capsys.readouterr().err


@pytest.mark.parametrize("order", [list, reversed])
@pytest.mark.parametrize(
    "lenient",
    [
        Results(findings=[FINDING], xfailed={FINDING.nodeid}),
        Results(findings=[replace(FINDING, severity="warning")]),
    ],
    ids=["xfailed", "warning"],
)
def test_an_error_of_one_job_fails_the_merge(lenient, order):
    json_report.write(lenient, Path("lenient.json"))
    json_report.write(Results(findings=[FINDING]), Path("failed.json"))
    assert main(["merge", "lenient.json"]) == 0
    assert main(["merge", *order(["lenient.json", "failed.json"]), "--json=all.json"]) == 1
    assert json.loads(Path("all.json").read_text())["xfailed"] == []


def test_a_command_prints_in_an_ascii_locale(tmp_path, monkeypatch):
    json_report.write(Results(findings=[FINDING]), Path("shard.json"))
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    done = Project(tmp_path).gpucheck("merge", "shard.json")
    assert (done.returncode, done.stderr) == (1, "") and r"donn\xe9es" in done.stdout


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"gpucheck {metadata.version('pytest-gpucheck')}\n"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_replaced_file_keeps_its_owner():
    os.chown(path := Path("shard.json"), 1234, 4321)
    write_atomically(path, "new")
    assert (path.stat().st_uid, path.stat().st_gid, path.read_text()) == (1234, 4321, "new")
