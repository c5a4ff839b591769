"""Without its option the plugin loads next to nothing, until a test asks for a check."""

import pytest
from projects import Project

WATCHED = """
import torch

def test_before():
    pass

def test_asks_late(request):
    request.getfixturevalue("watchpoints").add("output:*", "max_gt", param=1.0)
    torch.nn.Identity()(torch.full((2,), 5.0))
"""


@pytest.fixture(autouse=True)
def _not_a_worker(monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # A worker loads the whole plugin.


def test_run_loads_only_what_declares_the_options(tmp_path):
    project = Project(tmp_path)
    project.configure("gpucheck_severity = all = error")
    project.write("test_it.py", "import sys\ndef test_it(): print('loaded:', *sys.modules)")
    output = project.python("-m", "pytest", "-ppytest_gpucheck.plugin", "-s").stdout
    loaded = output.partition("loaded:")[2].splitlines()[0].split()
    assert "pytest_gpucheck.plugin" in loaded
    heavy = ("torch", "numpy", "pytest_gpucheck.api.check", "pytest_gpucheck.engine.engine")
    assert [name for name in loaded if name in heavy or ".watch" in name] == []


def test_pytest_does_not_rewrite_our_modules(tmp_path):
    project = Project(tmp_path)
    # As pytest does for each package that an installed plugin's wheel holds.
    project.write("installed.py", "import pytest\npytest.register_assert_rewrite('pytest_gpucheck')")
    project.write(
        "test_it.py",
        """
        from pytest_gpucheck.api import text

        def test_it():
            assert type(text.__spec__.loader).__name__ == "SourceFileLoader"
        """,
    )
    assert "1 passed" in project.python("-m", "pytest", "-pinstalled").stdout


def test_fixture_that_is_asked_for_late_still_fails_its_test(tmp_path):
    project = Project(tmp_path)
    project.write("test_it.py", WATCHED)
    done = project.python("-m", "pytest", "-ppytest_gpucheck.plugin")
    assert "1 failed, 1 passed" in done.stdout and "watchpoint: " in done.stdout
    assert "1 test checked, 0 not checked, 1 error" in done.stdout


def test_marker_that_a_conftest_adds_still_counts(tmp_path):
    project = Project(tmp_path)
    project.write(
        "conftest.py",
        """
        import pytest

        def pytest_collection_modifyitems(items):
            items[1].add_marker(pytest.mark.gpucheck_compiles_once())
        """,
    )
    project.write("test_it.py", "def test_a(): pass\ndef test_b(): pass")
    done = project.python("-m", "pytest", "-ppytest_gpucheck.plugin")
    assert "1 passed, 1 error" in done.stdout and "gpucheck_compiles_once(*inputs" in done.stdout
