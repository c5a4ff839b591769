"""Real races are found beside torch's own observers and other plugins, which see what they see alone."""

from pathlib import Path

from harness import run_pytest
from projects import Project, named

TESTS = """
import asyncio
import unittest

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

twins = pytest.mark.parametrize("waits", [True, False], ids=["clean", "racy"])


def work(waits):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        ones = torch.ones(4, 4, device="cuda")
    if waits:
        torch.cuda.current_stream().wait_stream(side)
    return ones @ ones


@twins
def test_profiler(waits):
    with torch.profiler.profile(record_shapes=True, profile_memory=True, with_stack=True) as profile:
        with torch.profiler.record_function("step"):
            work(waits)
    names = [event.name for event in profile.events()]
    assert (names.count("step"), names.count("aten::mm")) == (1, 1)


@twins
def test_after_the_profiler(waits):
    work(waits)


@twins
def test_dispatch_mode(waits):
    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(str(operator))
            return operator(*args, **(kwargs or {}))

    seen = []
    with Log():
        work(waits)
    assert seen == ["aten.ones.default", "aten.mm.default"]


@twins
def test_flop_counter(waits):
    with FlopCounterMode(display=False) as counter:
        work(waits)
    assert counter.get_total_flops() == 128


@twins
def test_function_mode(waits):
    class Log(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return function(*args, **(kwargs or {}))

    seen = []
    with Log():
        work(waits)
    assert [name for name in seen if name != "device"] == ["ones", "matmul"]


@twins
@pytest.mark.asyncio
async def test_asyncio(waits):
    await asyncio.to_thread(work, waits)


class TestCase(unittest.TestCase):
    def test_racy_subtest(self):
        with self.subTest():
            work(waits=False)
"""
PLUGINS = (
    "-pasyncio",
    "-ppytest_cov",
    "--cov=.",
    "-ptimeout",
    "--timeout=600",
    "-prerunfailures",
    "--reruns=1",
)


def test_observers_and_plugins(tmp_path):
    project = Project(tmp_path)
    project.configure("asyncio_default_fixture_loop_scope = function")
    project.write("test_it.py", TESTS)
    run = project.pytest("--gpucheck", *PLUGINS, device="sim")
    racy = {name for name in named(run, "passed") | named(run, "failed") if "racy" in name}
    assert (named(run, "failed"), len(racy), len(named(run, "passed"))) == (racy, 7, 6)
    assert [(f["rule"], f["line"], f["count"]) for f in run.findings()] == [("stream-race", 19, 1)] * 7
    assert "AssertionError" not in run.output and run.unchecked() == []


def test_example_of_a_custom_check():
    folder = Path(__file__).parents[2] / "examples" / "custom_check"
    run = run_pytest(folder, "--gpucheck", "--gpucheck-checks=precision", f"--confcutdir={folder}")
    assert (named(run, "failed"), named(run, "passed")) == (
        {"test_features_from_numpy"},
        {"test_features_in_single_precision"},
    )
    assert [(finding["path"], finding["line"]) for finding in run.findings()] == [("test_features.py", 12)]
