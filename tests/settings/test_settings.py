"""Settings as people write them."""

import pytest
from projects import XDIST, ToyProject

TESTS = "import toy\ndef test_a(): toy.bug()\ndef test_b(): toy.smell()\n"
INI = """[pytest]
gpucheck = true
gpucheck_checks = "toy"
gpucheck_severity = toy-bug = warning, toy-smell = error
gpucheck_ignore = toy-smell test_it.py::test_b  # Known
"""
IN_LINES = """[pytest]
GPUcheck = Yes  # everywhere
GPUCHECK-CHECKS =
    Toy  # ours
GPUCheck_Severity =
    # for now
    TOY-BUG: Warning,
    Toy-Smell Error
gpucheck_ignore =
    Toy-Smell .\\test_it.py::test_b  # Known
"""
TOML = """[tool.pytest.ini_options]
gpucheck = true
gpucheck_checks = "toy"
gpucheck_severity = ["toy-bug = warning", "toy-smell = error"]
gpucheck_ignore = "toy-smell test_it.py::test_b  # Known"
"""


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("pytest.ini", INI.encode()),
        ("pytest.ini", IN_LINES.replace("\n", "\r\n").encode("utf-8-sig")),
        ("pyproject.toml", TOML.replace("\n", "\r\n").encode()),
        pytest.param(
            "pyproject.toml",
            TOML.replace(".ini_options", "").encode(),
            marks=pytest.mark.skipif(pytest.version_tuple < (9,), reason="needs pytest's native TOML"),
        ),
    ],
    ids=["commas", "bom-crlf-case-lines", "toml", "native-toml"],
)
def test_forms_of_one_configuration(tmp_path, name, content):
    project = ToyProject(tmp_path, TESTS)
    (tmp_path / "pytest.ini").unlink()
    (tmp_path / name).write_bytes(content)
    run = project.pytest("--strict-config")
    assert run.exit_code == 0
    assert [(f["rule"], f["severity"]) for f in run.findings()] == [("toy-bug", "warning")]
    assert [(f["severity"], f["silenced_reason"]) for f in run.report["silenced"]] == [("error", "Known")]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "gpucheck_sevrity = all=off",
            "unknown ini key 'gpucheck_sevrity'. Did you mean 'gpucheck_severity'?",
        ),
        ("gpuchek_strict = 1", "Did you mean 'gpucheck_strict'?"),
        ("gpucheck_strict = maybe", "gpucheck_strict: 'maybe' is neither true nor false"),
        (
            "gpucheck_severity = toy_bug=off",
            "gpucheck_severity: unknown rule 'toy_bug'. Did you mean 'toy-bug'?",
        ),
        ("gpucheck_severity = toy-bug=eror", "unknown severity 'eror'. Did you mean 'error'?"),
        ("gpucheck_severity = toy-bug", "give each rule a severity"),
        (
            "gpucheck_ignore = toy-bgu a.py",
            "gpucheck_ignore: unknown rule 'toy-bgu'. Did you mean 'toy-bug'?",
        ),
        ("gpucheck_ignore = toy-bug", "has no pattern after 'toy-bug'"),
        ("gpucheck_ignore = a.py", "names no rule"),
        ("gpucheck_html = .", "is a folder"),
    ],
)
def test_mistake_gets_one_message(tmp_path, line, message):
    project = ToyProject(tmp_path, TESTS)
    project.configure(line)
    run = project.run()
    assert run.exit_code == pytest.ExitCode.USAGE_ERROR
    assert message in run.output and "Traceback" not in run.output


def test_unknown_check_is_refused_under_xdist(tmp_path):
    run = ToyProject(tmp_path, TESTS).run("--gpucheck-checks=tyo", *XDIST)
    assert run.exit_code == pytest.ExitCode.USAGE_ERROR
    assert run.output.count("unknown check 'tyo'. Did you mean 'toy'?") == 1 and "Traceback" not in run.output


def test_loading_the_plugin_warns_of_nothing(tmp_path):
    run = ToyProject(tmp_path, "def test_it(): pass").run("-Werror")
    assert run.exit_code == 0 and "warning" not in run.output
