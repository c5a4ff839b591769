"""--gpucheck-confirm, as a user sees it."""

import json
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from harness import run_pytest

CASES = Path(__file__).with_name("cases")
BY_NAME = {"fails": "test-fails", "differs": "value-differs", "harmless": "no-effect", "untried": "not-tried"}
OPTIONS = ("--gpucheck-checks=races", "-rN", "-pno:randomly")


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    folder = tmp_path_factory.mktemp("confirm")
    for name in ("block_reuse", "overlapped_copies", "pinned_memory", "threads_and_backward", "view_overlap"):
        shutil.copy(CASES / "core" / f"test_{name}.py", folder)
    shutil.copytree(CASES / "confirm", folder, dirs_exist_ok=True)
    result = run_pytest(folder, "--gpucheck-confirm", "--gpucheck-html=page.html", *OPTIONS, device="sim")
    result.page = (folder / "page.html").read_text()
    return result


def assert_as_named(outcome, files):
    tests = [
        name for name in outcome.outcomes if name.startswith(files) and outcome.outcomes[name] != "skipped"
    ]
    assert tests
    for test in tests:
        expected = BY_NAME.get(test.partition("::test_")[2].partition("_")[0])
        witnesses = [finding["witness"] for finding in outcome.findings(test.partition("::")[2])]
        assert {witness["result"] for witness in witnesses} == ({expected} if expected else set()), test
        assert outcome.outcomes[test] == ("failed" if expected else "passed"), test


def text_of(outcome, test):
    (finding,) = outcome.findings(test)
    return finding["witness"]["text"]


def test_each_race_gets_the_witness_that_its_name_says(outcome):
    assert_as_named(outcome, ("test_witnesses.py", "test_far_away.py"))


def test_each_labelled_race_changes_a_value(outcome):
    results = {one["witness"]["result"] for one in outcome.findings() if "test_bug_" in one["nodeid"]}
    assert "value-differs" in results and results <= {"value-differs", "test-fails"}


def test_witness_has_the_element_both_values_and_the_assertion(outcome):
    expected = """\
        With the write at test_witnesses.py:32 held back,
        test_witnesses.py:33 read 0.0 instead of 5.0 at [0] of the float32[4] tensor.
        The test then failed at test_witnesses.py:35: assert [0.0, 0.0, 0.0, 0.0] == ([10] * 4)"""
    assert text_of(outcome, "test_fails_on_a_stale_read") == textwrap.dedent(expected)
    assert "0.0 instead of 7.0 at [1, 2] of the float32[2, 3]" in text_of(
        outcome, "test_differs_at_one_element"
    )
    assert "it read 3.0 instead of 1.0" in text_of(outcome, "test_fails_when_freed_memory_is_reused")
    assert "also fails with nothing held back" in text_of(outcome, "that_cannot_run_twice")
    assert "\nThe test then failed at test_far_away.py:25: AssertionError" in text_of(outcome, "two_ranks")
    assert "also fails" not in text_of(outcome, "test_differs_with_the_same_random_numbers")


def test_terminal_and_page_show_the_witness(outcome):
    text = text_of(outcome, "test_differs_at_one_element")
    assert f"  Witness: value-differs\n{textwrap.indent(text, ' ' * 11)}\n" in outcome.output
    assert text in outcome.page


def test_second_runs_are_not_counted(outcome):
    used = int(re.search(r"races: (\d+) tests used the GPU", outcome.output)[1])
    assert (
        used == len(outcome.report["checked"]) == sum(one != "skipped" for one in outcome.outcomes.values())
    )
    assert outcome.unchecked() == [] and "SUBFAILED" not in outcome.output


def test_under_xdist_the_totals_are_those_of_one_run(outcome):
    pytest.importorskip("xdist")
    spread = run_pytest(
        CASES / "confirm", "test_witnesses.py", "-n1", "--gpucheck-confirm", *OPTIONS, device="sim"
    )
    assert_as_named(spread, ("test_witnesses.py",))
    assert re.search(rf"= {len(spread.outcomes) - 1} failed, 1 passed", spread.output)
    assert "  Witness: test-fails\n" in spread.output


def test_script_runs_again_with_the_same_random_numbers(tmp_path):
    script = """\
        import random, numpy, torch
        drawn = random.random(), numpy.random.rand(), torch.rand(1), torch.rand(1, device="cuda")
        with open("drawn", "a") as file:
            print(drawn, file=file)
        print("hello")
        host = torch.ones(4, device="cuda").to("cpu", non_blocking=True)
        assert host.sum() == 4, "wrong sum"
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    command = [sys.executable, "-m", "pytest_gpucheck", "run", "--confirm", "--device=sim", "--checks=races"]
    done = subprocess.run(
        [*command, "--json=r.json", "train.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (1, "hello\n"), done.stderr
    (finding,) = json.loads((tmp_path / "r.json").read_text())["findings"]
    assert finding["witness"]["result"] == "test-fails"
    assert "The script then failed with exit status 1: AssertionError: wrong sum" in done.stderr
    first, *others = (tmp_path / "drawn").read_text().splitlines()
    assert others == [first, first]
