"""Code that runs while no test does, and children that outlive the last test."""

import pytest
from projects import Project

RACING = """
    import torch

    def race():
        with torch.cuda.stream(torch.cuda.Stream()):
            values = torch.ones(8, device="cuda")
        values.sum()
        torch.cuda.synchronize()
"""
CONFTEST = """
    import os

    os.environ.update(CUDA_VISIBLE_DEVICES="0", OMP_NUM_THREADS="1")
    from racing import race

    race()

    def pytest_runtest_logfinish(nodeid):
        if "first" in nodeid:
            race()
"""
IMPORTED = """
    from racing import race

    race()
"""
COLLECTED = """
    import multiprocessing, signal, subprocess, sys, time
    from concurrent.futures import ProcessPoolExecutor
    import pytest, torch
    from racing import race

    FORK = multiprocessing.get_context("fork")
    KEPT = []

    def pytest_generate_tests(metafunc):
        if "first" in metafunc.function.__name__:
            race()

    def test_first_has_the_conftests_variables():
        assert (torch.cuda.device_count(), torch.get_num_threads()) == (1, 1)

    def test_idle_pool_and_daemon():
        KEPT.append(ProcessPoolExecutor(1, FORK))
        KEPT[0].submit(int).result()
        FORK.Process(target=time.sleep, args=(600,), daemon=True).start()

    def test_leaves_a_child():
        KEPT.append(subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE))

    def test_last():
        pass
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("outside"))
    for name, text in {
        "racing": RACING,
        "conftest": CONFTEST,
        "test_a": IMPORTED,
        "test_b": COLLECTED,
    }.items():
        project.write(f"{name}.py", text)
    return project.pytest("--gpucheck", device="sim", env={"OMP_NUM_THREADS": "2"})


def test_a_race_outside_any_test_fails_the_run(run):
    assert sorted((f["nodeid"], f["rule"], f["path"], f["line"]) for f in run.findings()) == [
        (nodeid, "stream-race", "racing.py", 6)
        for nodeid in ("(before the tests)", "(between tests)", "test_a.py", "test_b.py")
    ]
    assert run.exit_code == 1 and "4 failed, 4 passed" in run.output


def test_variables_that_a_conftest_sets_before_it_imports_torch_take_effect(run):
    assert run.outcomes["test_b.py::test_first_has_the_conftests_variables"] == "passed"


def test_only_a_child_that_is_still_at_work_leaves_its_test_not_checked(run):
    assert {(entry["nodeid"], entry["reason"]) for entry in run.report["unchecked"]} == {
        ("test_b.py::test_leaves_a_child", "a child process was still running when the checks ended")
    }
