"""Native parts are built once, announced, and never loaded damaged."""

import contextlib
import ctypes
import os
import shutil
import textwrap
from pathlib import Path

import pytest
from projects import Project

from pytest_gpucheck.api.check import CannotStart
from pytest_gpucheck.instrument.build import build, cache_folder


@pytest.fixture
def sources(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUCHECK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("pytest_gpucheck.instrument.build.uncaptured", contextlib.nullcontext)
    (tmp_path / "answer.c").write_text('#include "number.h"\nint answer(void) { return NUMBER; }\n')
    return tmp_path


def built(folder, number=42):
    return build("answer", [folder], {"number.h": f"#define NUMBER {number}"}, uses_torch=False)


def test_part_is_built_once_for_each_source(sources, capsys):
    assert [ctypes.CDLL(built(sources, number)).answer() for number in (1, 2, 1)] == [1, 2, 1]
    assert capsys.readouterr().err.count("gpucheck: building the answer, once") == 2


def test_truncated_library_is_built_again(sources):
    library = built(sources)
    os.truncate(library, library.stat().st_size // 4)
    assert ctypes.CDLL(built(sources)).answer() == 42


def test_flags_in_cxx_get_a_library_of_their_own(sources, monkeypatch):
    plain = built(sources)
    monkeypatch.setenv("CXX", f"{shutil.which('c++')} -g")
    assert built(sources) != plain


def test_warnings_are_kept_and_errors_named(sources):
    assert not built(sources).with_suffix(".log").exists()
    assert "unused" in built(sources, "({ int unused; 1; })").with_suffix(".log").read_text()
    with pytest.raises(CannotStart, match=r"cannot build its native part .*nonsense"):
        built(sources, "nonsense")


def test_build_during_a_test_is_announced_past_the_capture(sources):
    project = Project(sources)
    project.write(
        "test_it.py",
        """
        from pathlib import Path
        from pytest_gpucheck.instrument.build import build, cache_folder

        def test_it(capsys):
            build("answer", [Path.cwd()], {"number.h": "#define NUMBER 1"}, uses_torch=False)
            assert capsys.readouterr().err == ""
        """,
    )
    run = project.pytest("--gpucheck", "--gpucheck-checks=guards")
    assert run.exit_code == 0 and "gpucheck: building the answer" in run.output


def test_our_parts_build_without_warnings(tmp_path):
    script = """
        from pytest_gpucheck.cli import main
        from pytest_gpucheck.device import parts
        main(["build"])
        print(parts.tap_alone(), parts.simulator(), open("/proc/self/maps").read(), sep="\\n")
    """
    lines = Project(tmp_path).python("-c", textwrap.dedent(script)).stdout.splitlines()
    ours = {Path(line.split(maxsplit=5)[-1]) for line in lines if line.endswith(".so")}
    ours = {path for path in ours if path.parent == cache_folder().resolve()}
    names = {path.name.rpartition("-")[0] for path in ours}
    assert names >= {"simulator", "tap", "ptx-engine", "bridge", "detector", "listener", "walker", "screen"}
    assert [log.read_text() for path in ours if (log := path.with_suffix(".log")).exists()] == []
