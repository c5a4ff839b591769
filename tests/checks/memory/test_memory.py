"""The labelled programs, with every default check on, and what their reports say."""

import importlib.util
import random
from pathlib import Path

import pytest
from harness import DEVICES, assert_as_labelled, labelled_tests, run_pytest
from projects import XDIST, Project

from pytest_gpucheck.checks.memory.recordings import Spans

CASES = Path(__file__).with_name("cases")
HAS_TRITON = importlib.util.find_spec("triton") is not None
LABELS = {
    test: labels for test, labels in labelled_tests(CASES).items() if HAS_TRITON or "triton" not in test
}
FILES = sorted({test.partition("::")[0] for test in LABELS})
ON_ANY_DEVICE = ["test_memory_graphs.py", "test_memory_lifetimes.py", "test_memory_schemas.py"]


@pytest.fixture(scope="module")
def outcome():
    return run_pytest(CASES, "--gpucheck", *FILES, "limits.py", device="sim")


@pytest.mark.parametrize("test", LABELS)
def test_case_is_judged_as_labelled(outcome, test):
    assert_as_labelled(outcome, test, LABELS[test])


def story(outcome, test):
    """The message, and each paragraph's title with the source of its first line."""
    (finding,) = outcome.findings(test)
    parts = [
        (part["title"], *(frame["source"] for frame in part["stack"][:1])) for part in finding["evidence"]
    ]
    return [finding["message"], *(": ".join(part).partition("  #")[0] for part in parts)]


def test_report_of_an_uninitialized_read(outcome):
    assert story(outcome, "test_bug_zero_weights_on_unwritten_cache_rows") == [
        "test_memory_uninitialized.py:44 reads a value that comes from uninitialized memory, "
        "allocated at test_memory_uninitialized.py:39",
        "Read on the CPU by tolist(): return context.tolist()",
        "First computed on by aten::mm: context = weights @ values",
        'Allocated with no value, on the simulated GPU: values = allocate(8, 4, device="cuda")',
    ]


@pytest.mark.parametrize(
    ("test", "use", "allocation"),
    [
        ("test_bug_index", "index", "torch.empty(3"),
        ("test_bug_shape", "shape", "torch.empty(total"),
        ("test_bug_kernel_asserts_on_it", "failure", "torch.empty(total"),
        ("test_bug_garbage_scattered_into_a_defined_tensor", "reaches_python", "torch.empty(total"),
        ("test_bug_no_gradient_written_for_an_idle_expert", "parameter", "allocate(experts)"),
        ("test_bug_counters_grown_by_resize", "reaches_python", "counts.resize_(6)"),
    ],
)
def test_finding_names_the_use_and_the_allocation(outcome, test, use, allocation):
    (finding,) = outcome.findings(test)
    assert finding["details"]["use"] == use
    assert allocation in finding["related"]["source"]


def test_report_of_freed_memory(outcome):
    assert story(outcome, "test_bug_workspace_regrown_after_capture") == [
        "test_memory_graphs.py:33 replays a CUDA graph that writes memory which was freed at "
        "test_memory_graphs.py:25",
        "Replayed: graph.replay()",
        "The captured write, by aten::mul: "
        "graph, total = capture(lambda: torch.mul(token, 2, out=arena.take(8)).sum())",
        "Freed: self.memory = full(size, 0)",
        "The tensor: float32[8] on cuda:0 (simulated), allocated at: "
        'return torch.full((size,), float(value), device="cuda")',
    ]


def test_report_of_an_overwritten_result(outcome):
    assert story(outcome, "test_bug_output_overwritten_by_another_graph_of_the_pool")[:3] == [
        "test_memory_graphs.py:145 reads a tensor which the replay at test_memory_graphs.py:144 "
        "has overwritten",
        "Read by aten::sum: return kept.sum().item()",
        "Overwritten by a replay of another graph: verify.replay()",
    ]


def test_report_of_an_undeclared_write(outcome):
    assert story(outcome, "test_bug_residual_updated_in_place") == [
        "test_memory_schemas.py:12 writes the argument residual of schemas::normalize, "
        "which its schema calls constant",
        "Write to float32[4] on cuda:0 (simulated): residual += x",
        'Inside this call of schemas::normalize: operator(torch.ones(4, device="cuda"), residual)',
    ]


@pytest.mark.parametrize(
    ("test", "reason"),
    [
        ("test_capture_that_goes_round_the_wrapper", "whose capture no checked test had seen"),
        ("test_too_large_for_trials", "aten::sum at limits.py:15 computed on more than 256 MiB"),
    ],
)
def test_limit_never_counts_as_clean(outcome, test, reason):
    own = [entry for entry in outcome.report["unchecked"] if entry["check"] == "memory"]
    assert [reason in entry["reason"] for entry in own if entry["nodeid"].endswith(test)] == [True]


def test_simulator_runs_every_rule(outcome):
    assert "uninitialized-read did not run" not in outcome.output


@pytest.mark.skipif("nullcuda" not in DEVICES, reason="needs torch's CUDA build")
def test_real_device_path_runs_two_rules_and_names_the_third():
    """No kernel computes there, so only the findings count."""
    arguments = ("--gpucheck", "--gpucheck-checks=memory", *ON_ANY_DEVICE, "-k", "not graph_trees")
    outcome = run_pytest(CASES, *arguments, device="nullcuda-bare")
    expected = {test: labels for test, labels in LABELS.items() if test.partition("::")[0] in ON_ANY_DEVICE}
    assert {test: {(f["rule"], f["line"]) for f in outcome.findings(test)} for test in expected} == expected
    assert outcome.unchecked() == []
    assert outcome.output.count("uninitialized-read did not run, since it needs --gpucheck-device=sim") == 1


PARENT_AND_CHILD = """
    import multiprocessing
    import torch

    def read():
        torch.empty(2, device="cuda").sum().item()

    def test_it():
        child = multiprocessing.get_context("fork").Process(target=read)
        child.start()
        child.join()
        torch.empty(2, device="cuda").tolist()

    if __name__ == "__main__":
        test_it()
"""


@pytest.mark.parametrize("how", ["xdist", "script"])
def test_workers_scripts_and_their_children_are_checked_by_default(tmp_path, how):
    project = Project(tmp_path)
    project.write("test_it.py", PARENT_AND_CHILD)
    if how == "xdist":
        findings = project.pytest("--gpucheck", XDIST[0], "-n1", device="sim").findings()
    else:
        assert project.gpucheck("run", "--device=sim", "--json", "report.json", "test_it.py").returncode == 1
        findings = project.read_json("report.json")["findings"]
    assert sorted((f["rule"], f["line"]) for f in findings) == [("uninitialized-read", n) for n in (5, 11)]


def test_spans_agree_with_a_set():
    rng = random.Random(0)
    for _ in range(300):
        added = [sorted(rng.sample(range(24), 2)) for _ in range(rng.randrange(5))]
        start, end = sorted(rng.sample(range(24), 2))
        found = Spans(added).within(start, end)
        wanted = {byte for span in added for byte in range(*span) if start <= byte < end}
        assert [byte for span in found for byte in range(*span)] == sorted(wanted)
        assert all(first < last for first, last in found)
