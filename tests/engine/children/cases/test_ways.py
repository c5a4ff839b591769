"""The ways to start and end a child."""

import concurrent.futures
import multiprocessing
import os
import subprocess
import sys
import time

import pytest
import torch
import workers

# A real GPU cannot be used in the fork of a process that has looked for one.
METHOD = "forkserver" if "nullcuda_values" in sys.modules else "fork"
FORK = multiprocessing.get_context(METHOD)
multiprocessing.set_forkserver_preload(["workers"])


def run(target, method=METHOD):
    process = multiprocessing.get_context(method).Process(target=target)
    process.start()
    process.join()
    return process.exitcode


def test_fork():
    assert run(workers.race) == 0


def test_clean_fork():
    assert run(workers.no_race) == 0


def test_forkserver():
    assert run(workers.race, "forkserver") == 0


def test_clean_child_of_the_same_forkserver():
    assert run(workers.no_race, "forkserver") == 0


def test_one_rank_of_two():
    torch.multiprocessing.start_processes(workers.race_on_rank_one, nprocs=2, start_method=METHOD)


@pytest.mark.skipif(METHOD != "fork", reason="see METHOD")
def test_bare_fork():
    if not (pid := os.fork()):
        try:
            workers.race_then_exit()
        finally:
            os._exit(1)
    os.waitpid(pid, 0)


def test_grandchild():
    assert run(workers.race_in_a_grandchild) == 0


def test_pool():
    with FORK.Pool(2) as pool:
        pool.map(workers.race, range(4))


def test_clean_pool():
    with FORK.Pool(2) as pool:
        pool.map(workers.no_race, range(4))


@pytest.fixture(scope="module")
def executor():
    with concurrent.futures.ProcessPoolExecutor(1, FORK) as executor:
        yield executor


def test_clean_task_of_a_lasting_executor(executor):
    executor.submit(workers.no_race).result()


def test_task_of_a_lasting_executor(executor):
    executor.submit(workers.race).result()


def test_clean_task_after_the_race(executor):
    executor.submit(workers.no_race).result()


def test_child_raises():
    assert run(workers.race_then_raise) == 1


def test_killed():
    assert run(workers.die) < 0


@pytest.fixture
def hanging_child():
    ours, theirs = FORK.Pipe()
    process = FORK.Process(target=workers.race_then_hang, args=(theirs,))
    process.start()
    theirs.close()
    ours.recv()
    yield
    process.kill()
    process.join()


def test_killed_after_a_race(hanging_child):
    pass


def test_clean_helper_is_terminated():
    process = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
    process.start()
    process.terminate()
    process.join()


def test_clean_data_loader():
    loader = torch.utils.data.DataLoader(range(8), num_workers=2, persistent_workers=True)
    assert sum(batch.item() for batch in loader) == 28


@pytest.mark.no_race
@pytest.mark.gpucheck_ignore("stream-race", reason="no_race overrides this")
def test_marked():
    run(workers.race)


def test_script_with_an_environment_of_its_own():
    kept = {name: os.environ[name] for name in ("HOME", "LD_PRELOAD", "GPUCHECK_CACHE") if name in os.environ}
    path = os.pathsep.join(entry for entry in sys.path if "nullcuda" in entry)
    subprocess.run([sys.executable, workers.__file__, "race"], env={**kept, "PYTHONPATH": path}, check=True)
