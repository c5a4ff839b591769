"""A user's project in a temporary folder."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

from harness import run_pytest

# Only the plugins that a test asks for are loaded, since the others would double its time.
ENVIRONMENT = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "GITHUB_WORKSPACE": ""}
TOY_ARGUMENTS = ("--gpucheck", "--gpucheck-checks=toy")
XDIST = ("-pxdist", "-n2")


class Project:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.configure("")

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        shutil.rmtree(path.parent / "__pycache__", ignore_errors=True)  # It goes by whole seconds.
        return path

    def edit(self, name, old, new):
        text = (self.folder / name).read_text(encoding="utf-8")
        assert old in text
        self.write(name, text.replace(old, new, 1))

    def configure(self, text):
        self.write("pytest.ini", "[pytest]\n" + textwrap.dedent(text))

    def read_json(self, name):
        return json.loads((self.folder / name).read_text(encoding="utf-8"))

    def pytest(self, *arguments, env=None, **options):
        environment = {**ENVIRONMENT, **(env or {})}
        return run_pytest(self.folder, "-ppytest_gpucheck.plugin", *arguments, env=environment, **options)

    def python(self, *arguments, input=""):
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=self.folder,
            env={**os.environ, **ENVIRONMENT},
            input=input,
            capture_output=True,
            text=True,
            timeout=900,
        )
        print(done.stdout, done.stderr)  # Shown if the calling test fails.
        return done

    def gpucheck(self, *arguments):
        return self.python("-m", "pytest_gpucheck", *arguments)


class ToyProject(Project):
    """Its tests may `import toy`, and its runs have that check on."""

    def __init__(self, folder, tests=None):
        super().__init__(folder)
        shutil.copy(Path(__file__).with_name("toy_check.py"), self.folder / "toy.py")
        self.write("conftest.py", "from toy import pytest_gpucheck_checks\n")
        if tests:
            self.write("test_it.py", tests)

    def run(self, *arguments, **options):
        return self.pytest(*TOY_ARGUMENTS, *arguments, **options)


def named(run, outcome):
    """The names of the tests with that outcome."""
    return {name.partition("::")[2] for name, seen in run.outcomes.items() if seen == outcome}


def silenced(run):
    """By test name: what silenced its finding, and the reason."""
    return {
        f["nodeid"].rpartition("::")[2]: (f["silenced"], f["silenced_reason"]) for f in run.report["silenced"]
    }
