"""The tap has torch leave out views while it is alone. Another observer of operators still sees each."""

import pytest
from projects import Project, named

TESTS = """
import json
from concurrent.futures import ThreadPoolExecutor

import torch
from torch._C import _profiler

VIEWS = ["aten::t", "aten::transpose", "aten::as_strided"]


def names_in_trace(path):
    names = [node["name"] for node in json.loads(path.read_text())["nodes"]]
    return [name for name in names if name.startswith("aten::")]


def used_tensor():
    x = torch.ones(2, 2, device="cuda")
    x.t()
    return x


def profile_view(profiler, x):
    with profiler as profile:
        x.t()
    events = profile.events() if hasattr(profile, "events") else profile.function_events
    return [event.name for event in events if event.name.startswith("aten::")]


def test_profiler():
    x = used_tensor()
    for _ in range(2):
        assert profile_view(torch.profiler.profile(), x) == VIEWS
        x.t()


def test_legacy_profiler_on_a_thread():
    x = used_tensor()
    with ThreadPoolExecutor() as pool:
        assert pool.submit(profile_view, torch.autograd.profiler_legacy.profile(), x).result() == VIEWS


def test_execution_trace(tmp_path):
    observer = torch.profiler.ExecutionTraceObserver().register_callback(str(tmp_path / "trace.json"))
    x = used_tensor()
    observer.start()
    x.t()
    observer.stop()
    observer.unregister_callback()
    assert sorted(names_in_trace(tmp_path / "trace.json")) == sorted(VIEWS)


def test_unannounced_observer_from_its_first_kernel_on(tmp_path):
    x = used_tensor()
    _profiler._add_execution_trace_observer(str(tmp_path / "trace.json"))
    _profiler._enable_execution_trace_observer()
    x.neg_().t()
    _profiler._disable_execution_trace_observer()
    _profiler._remove_execution_trace_observer()
    assert set(VIEWS) <= set(names_in_trace(tmp_path / "trace.json"))
"""
NUMERICS = """
import torch

infinite = torch.full((2,), torch.inf, device="cuda")
torch.ones(2, device="cuda").softmax(0)


def test_it():
    infinite.softmax(0)
"""


@pytest.mark.parametrize(
    "test",
    [
        "test_profiler",
        "test_legacy_profiler_on_a_thread",
        "test_execution_trace",
        "test_unannounced_observer_from_its_first_kernel_on",
    ],
)
def test_an_observer_sees_views(tmp_path, test):
    """Each has a process of its own, since the first observer ends the leaving out for good."""
    project = Project(tmp_path)
    project.write("test_it.py", TESTS)
    run = project.pytest("--gpucheck", "--gpucheck-checks=races", f"test_it.py::{test}", device="sim")
    assert named(run, "passed") == {test} and run.unchecked() == []


def test_numerics_names_the_composite_that_was_called(tmp_path):
    project = Project(tmp_path)
    project.write("test_it.py", NUMERICS)
    run = project.pytest("--gpucheck", "--gpucheck-checks=races,numerics", device="sim")
    (finding,) = run.findings()
    assert "(aten::softmax)" in finding["message"]
