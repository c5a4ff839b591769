"""Watchpoints and dumps in a running test."""

import re
import textwrap
from pathlib import Path

import numpy as np
import pytest
from harness import run_pytest

from pytest_gpucheck import Dump

CASES = Path(__file__).with_name("cases") / "watched"
TESTS = re.findall(r"^def (test_\w+)", (CASES / "test_watched.py").read_text(), re.MULTILINE)
INI = """gpucheck_watch=
    param:head.weight  Change_Too_Large  abs_mean_update_ratio_gt = 0.01  # a comment
    output:decoder.* has_nan
"""


@pytest.fixture(scope="module")
def with_plugin_off():
    return run_pytest(CASES, "test_watched.py")


@pytest.mark.parametrize("test", TESTS)
def test_outcome_is_as_named(with_plugin_off, test):
    results = {
        result
        for name, result in with_plugin_off.outcomes.items()
        if f"{name}[".startswith(f"test_watched.py::{test}[")
    }
    assert results == {"passed" if test.startswith("test_passes") else "failed"}
    assert bool(with_plugin_off.unchecked(test)) == test.startswith("test_passes_but")


def test_a_hit_gives_tensor_step_threshold_and_value(with_plugin_off):
    report = """
        watchpoint: input:backbone.0 in iteration 1 hits max_gt: max = 14 > 10 (2 times)

          Watchpoint 1, input:backbone.0 max_gt, set at
            test_watched.py:35 in test_marker_hits
              35 | @pytest.mark.gpucheck_watch("input:backbone.0", "max_gt", param=10)
        """
    assert textwrap.dedent(report) in with_plugin_off.output
    assert "input:backbone.0 in iteration 2 hits max_gt: max = 21 > 10" in with_plugin_off.output


def test_hits_before_a_removal_stand(with_plugin_off):
    [finding] = with_plugin_off.findings("test_fixture_hits_and_is_removed")
    assert [hit["iteration"] for hit in finding["details"]["hits"]] == [1]
    assert "watchpoints.add(" in finding["source"]


def test_last_gradients_are_read(with_plugin_off):
    [finding] = with_plugin_off.findings("test_gradients_are_read_at_the_end_with_no_optimizer")
    assert "grad:head.bias in iteration 0 hits too_large: abs_mean = 4 > 1" in str(finding)


def test_pattern_that_matches_nothing_is_a_usage_error(with_plugin_off):
    assert (
        "usage error: 'param:haed.*' matches nothing. The nearest names: param:head."
        in with_plugin_off.output
    )


@pytest.mark.parametrize(
    ("source", "arguments", "message"),
    [
        ("@pytest.mark.gpucheck_watch('grad:*', 'max_gt')", [], "max_gt needs a threshold"),
        (
            "",
            ["-ogpucheck_watch=weight has_nan"],
            "gpucheck_watch: 'weight has_nan': the target 'weight' must",
        ),
        ("", ["--gpucheck-dump=."], "holds a dump that gpucheck did not write"),
    ],
)
def test_bad_setting_stops_the_run(tmp_path, source, arguments, message):
    (tmp_path / "rank_0").mkdir()
    (tmp_path / "test_it.py").write_text(f"import pytest\n{source}\ndef test_it(): pass\n")
    outcome = run_pytest(tmp_path, *arguments)
    assert outcome.exit_code == pytest.ExitCode.USAGE_ERROR
    assert message in outcome.output


@pytest.fixture(scope="module")
def dumped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dump")
    (folder / "gpucheck-dump.json").write_text('{"version": 1}')
    earlier = folder / "rank_0" / "test_dumped.py%3A%3Atest_bfloat16" / "0" / "9"
    earlier.mkdir(parents=True)
    np.save(earlier / "Parameter.stale.0.0.1.output.0.DefaultFormat.float64.npy", np.ones(1))
    arguments = (f"--gpucheck-dump={folder}", "--gpucheck-dump-only=head*,input:backbone", f"-o{INI}")
    return folder, run_pytest(CASES, "test_dumped.py", "--gpucheck", "--gpucheck-checks=numerics", *arguments)


def test_dump_gives_the_hits_of_the_live_run(dumped):
    folder, outcome = dumped
    [finding] = outcome.findings("test_training[a/b.c]")
    live = [(hit["iteration"], hit["parameters"][0]["actual"]) for hit in finding["details"]["hits"]]
    dump = Dump(folder, test="a/b.c")
    dump.add("param:head.weight", "change_too_large", abs_mean_update_ratio_gt=0.01)
    assert [(hit.iteration, hit.actual) for hit in dump.check()] == live
    assert len(live) == 3
    assert dump.problems == []


def test_dump_holds_the_chosen_tensors_of_this_run(dumped):
    folder, outcome = dumped
    assert Dump(folder, test="long").read("input:backbone", 2)[3].tolist() == [18, 21]
    assert Dump(folder, test="bfloat16").iterations == [0]
    [path] = folder.glob("rank_0/*bfloat16/0/0/Parameter.head.bias.*")
    assert path.name.endswith(".output.0.DefaultFormat.bfloat16.npy")
    assert np.load(path).dtype == np.float32
    assert not list(folder.rglob("Parameter.backbone*"))
    assert next(folder.rglob("*.csv")).read_text() == "0\n1\n2\n3\n"
    assert "no test had a tensor for 'output:decoder.* has_nan" in outcome.output
