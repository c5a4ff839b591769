"""What the collectives check costs, and how soon it reports a deadlock.

    python benchmarks/collectives.py [cost] [memory] [deadlock] [removed] [--calls N]

cost      The CPU time that the check adds to an all_reduce on the simulator, with the judging, against
          what TORCH_DISTRIBUTED_DEBUG=DETAIL adds to one on gloo.
memory    The peak memory of a rank and of the judge, after a tenth of the calls and after all of them.
deadlock  The time from the last of 8 ranks' blocking until the finding is there.
removed   Leaves out each collective of DDP, FSDP2 and DTensor on one rank in turn, and counts the reports.
"""

import argparse
import contextlib
import importlib
import io
import itertools
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

from pytest_gpucheck import checking

BATCH = 50
FORK = multiprocessing.get_context("fork")


def in_forks(count: int, function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """Returns what `function(number, *arguments)` returns in each."""
    results = FORK.SimpleQueue()

    def run(number: int) -> None:
        results.put((number, function(number, *arguments)))

    processes = [FORK.Process(target=run, args=(number,)) for number in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
        assert not process.exitcode
    return [result for _, result in sorted(results.get() for _ in processes)]


def on_ranks(size: int, backend: str, worker: Callable[..., Any], *arguments: Any) -> list[Any]:
    def run(rank: int, store: str) -> Any:
        if backend == "nccl":
            torch.cuda.set_device(rank)
        dist.init_process_group(backend, store, rank=rank, world_size=size)
        try:
            return worker(torch.ones(16, device="cuda" if backend == "nccl" else "cpu"), *arguments)
        finally:
            dist.destroy_process_group()

    with tempfile.TemporaryDirectory() as folder:
        return in_forks(size, run, f"file://{folder}/store")


def simulated(checks: str = "collectives") -> Any:
    return checking(fail=False, device="sim", sim_devices=8, checks=checks)


def peak_memory() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def reduce_often(values: torch.Tensor, calls: int) -> float:
    """Returns the CPU time."""
    dist.all_reduce(values.zero_())
    start = time.process_time()
    for _ in range(calls):
        dist.all_reduce(values)
    return time.process_time() - start


def reduce_in_batches(values: torch.Tensor, calls: int) -> list[float]:
    """Returns the peak memory after each tenth. Torch's own cost is that of one operator for each batch."""
    tensors, peaks = [torch.zeros_like(values) for _ in range(BATCH)], []
    for _ in range(10):
        for _ in range(calls // BATCH // 10):
            dist.group.WORLD.allreduce_coalesced(tensors).wait()
        peaks.append(peak_memory())
    return peaks


def time_on_simulator(_: int, checks: str, calls: int) -> tuple[float, float]:
    with simulated(checks) as report:
        seconds = sum(on_ranks(2, "nccl", reduce_often, calls))
        start = time.process_time()
    assert not report.findings and not report.unchecked
    return seconds, time.process_time() - start


def time_on_gloo(_: int, level: Any, calls: int) -> Any:
    dist.set_debug_level(level)
    return sum(on_ranks(2, "gloo", reduce_often, calls))


def cost(calls: int, rounds: int = 3) -> bool:
    ours, theirs, plain = [], [], []
    for _ in range(rounds):
        without, checked = (
            sum(in_forks(1, time_on_simulator, checks, calls)[0]) for checks in ("races", "races,collectives")
        )
        off, detail = (
            in_forks(1, time_on_gloo, level, calls)[0]
            for level in (dist.DebugLevel.OFF, dist.DebugLevel.DETAIL)
        )
        ours.append(checked - without)
        theirs.append(detail - off)
        plain.append(without)
    ours, theirs, plain = (statistics.median(times) / calls / 2 * 1e6 for times in (ours, theirs, plain))
    print(f"CPU time for one call on one rank: {plain:.0f} us on the simulator without the check")
    print(f"The check adds {ours:.0f} us, and DETAIL adds {theirs:.0f} us: a ratio of {ours / theirs:.2f}")
    return ours < theirs


def memory_of(_: int, calls: int) -> tuple[float, ...]:
    with simulated() as report:
        (early, *_, late), _ = on_ranks(2, "nccl", reduce_in_batches, calls)
        before = peak_memory()
    assert not report.findings and not report.unchecked
    return early, late, before, peak_memory()


def memory(calls: int) -> bool:
    early, late, before, after = in_forks(1, memory_of, calls)[0]
    print(f"Peak memory of a rank: {early:.1f} MiB after {calls // 10} calls, {late:.1f} MiB after {calls}")
    print(f"Peak memory of the judge: {before:.1f} MiB before it reads the log, {after:.1f} MiB after")
    return max(late - early, after - before) < 8


def receive_first(values: torch.Tensor) -> float:
    dist.barrier()
    blocked = time.monotonic()
    with contextlib.suppress(dist.DistBackendError):
        dist.recv(values, (dist.get_rank() - 1) % dist.get_world_size())
    return blocked


def time_of_deadlock(_: int) -> float:
    with contextlib.redirect_stderr(io.StringIO()), simulated() as report:
        blocked = max(on_ranks(8, "nccl", receive_first))
    assert [finding.rule for finding in report.findings] == ["collective-deadlock"]
    return time.monotonic() - blocked


def deadlock(_: int) -> bool:
    (seconds,) = in_forks(1, time_of_deadlock)
    print(f"A circle of 8 ranks: all had ended, with the finding, {seconds:.1f} s after the last blocked")
    return seconds < 10


def train(values: torch.Tensor, library: str, removed: int) -> tuple[int, bool]:
    """Returns the number of calls, and whether the rank raised."""
    from torch.distributed import fsdp
    from torch.distributed.tensor import init_device_mesh, parallel

    from pytest_gpucheck.device.simulator.distributed import kernels, lanes, transport

    on_nccl, count = kernels._on_nccl, itertools.count(1)

    def leave_one_out(call: Any, backend: Any) -> Any:
        if next(count) != removed or dist.get_rank() == 0:
            return on_nccl(call, backend)
        done = transport.Transfer(is_over=True)
        return lanes.Work(backend.lane(call.device), done, torch.cuda.current_stream(), call.outputs, [])

    model: Any = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16)).cuda()
    with mock.patch.object(kernels, "_on_nccl", leave_one_out), contextlib.suppress(RuntimeError):
        if library == "DDP":
            model = nn.parallel.DistributedDataParallel(model)
        elif library == "FSDP2":
            for module in (model[0], model):
                fsdp.fully_shard(module)
        else:
            plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
            parallel.parallelize_module(model, init_device_mesh("cuda", (2,)), plan)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, foreach=False)
        for _ in range(2):
            model(values[None]).sum().backward()
            optimizer.step()
        return next(count) - 1, False
    return 0, True


def without(_: int, library: str, removed: int) -> tuple[int, str]:
    with contextlib.redirect_stderr(io.StringIO()), simulated() as report:
        (calls, _), (_, raised) = on_ranks(2, "nccl", train, library, removed)
    rules = [finding.rule for finding in report.findings]
    return calls, rules[0] if rules else "the rank fails by itself" if raised else "nothing"


def removed(_: int) -> bool:
    for module in ("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor.parallel"):
        importlib.import_module(module)  # Once, before the forks.
    all_seen = True
    for library in ("DDP", "FSDP2", "DTensor"):
        ((calls, intact),) = in_forks(1, without, library, 0)
        outcomes = Counter(in_forks(1, without, library, call + 1)[0][1] for call in range(calls))
        print(f"{library}: intact, {intact}. Without each of its {calls} calls: {dict(outcomes)}")
        all_seen &= intact == "nothing" and "nothing" not in outcomes
    return all_seen


def main() -> bool:
    parts = {
        "cost": (cost, 500),
        "memory": (memory, 100_000),
        "deadlock": (deadlock, 0),
        "removed": (removed, 0),
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--calls", type=int)
    arguments = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    met = [parts[name][0](arguments.calls or parts[name][1]) for name in arguments.parts]
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
