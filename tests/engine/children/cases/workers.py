"""What the children run. As a script: workers.py FUNCTION [ARGUMENT ...]."""

import contextlib
import os
import signal
import sys
import time

import torch

if "nullcuda" in os.environ.get("LD_PRELOAD", ""):
    import nullcuda_values  # noqa: F401


def race(*arguments):
    with torch.cuda.stream(torch.cuda.Stream()):
        values = torch.ones(8, device="cuda")  # The earlier access.
    values.sum()  # The race.
    torch.cuda.synchronize()


def no_race(*arguments):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        values = torch.ones(8, device="cuda")
    torch.cuda.current_stream().wait_stream(side)
    assert values.sum().item() == 8


def race_on_rank_one(rank=None):
    race() if int(os.environ["RANK"] if rank is None else rank) == 1 else no_race()


def race_then_exit():
    race()
    os._exit(0)


def race_then_raise():
    race()
    raise ValueError("the child's own error")


def die():
    no_race()
    os.kill(os.getpid(), signal.SIGKILL)


def race_then_hang(connection):
    race()
    connection.send("done")
    time.sleep(600)


def race_in_a_grandchild():
    process = torch.multiprocessing.get_context("fork").Process(target=race, name="grandchild")
    process.start()
    process.join()


def catch_a_gap():
    with contextlib.suppress(NotImplementedError):
        torch.cuda.tunable.enable()


def meet_a_gap():
    torch.cuda.tunable.enable()


def make_a_nan():
    torch.zeros(2) / torch.zeros(2)


def compile_dynamic():
    torch.compile(lambda x: x * 2, backend="eager", dynamic=True)(torch.ones(4))


def print_devices():
    print(torch.cuda.device_count(), torch.cuda.is_available() and torch.cuda.mem_get_info()[1])


if __name__ == "__main__":
    for name in sys.argv[1:]:
        globals()[name]()
