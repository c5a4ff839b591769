import os
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist


def serve(rank, size, store, connection):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.cuda.set_device(rank)
    timeout = timedelta(seconds=60)
    dist.init_process_group("nccl", f"file://{store}", timeout, size, rank)
    for function, arguments in iter(connection.recv, None):
        try:
            answer = function(rank, *arguments), None
            torch.cuda.synchronize()
        except Exception:
            answer = None, traceback.format_exc()
            print(answer[1], flush=True)  # Its peers may now wait for it until they time out.
        connection.send(answer)
    dist.destroy_process_group()


def running_ranks(size, store):
    context = torch.multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["torch", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.pipelining", "pytest"]
    )
    pipes = [context.Pipe() for _ in range(size)]
    processes = [
        context.Process(target=serve, args=(rank, size, store, pipe[1]), daemon=True)
        for rank, pipe in enumerate(pipes)
    ]
    for process, (_, theirs) in zip(processes, pipes, strict=True):
        process.start()
        theirs.close()

    def run(function, *arguments):
        for ours, _ in pipes:
            ours.send((function, arguments))
        answers = [ours.recv() for ours, _ in pipes]
        assert not any(error for _, error in answers), next(error for _, error in answers if error)
        return [result for result, _ in answers]

    yield run
    for ours, _ in pipes:
        ours.send(None)
    for process in processes:
        process.join()


@pytest.fixture(scope="session")
def two_ranks(tmp_path_factory):
    """Calls a function on each rank of an NCCL group. They serve every test, as starting takes seconds."""
    yield from running_ranks(2, tmp_path_factory.mktemp("two") / "store")


@pytest.fixture(scope="session")
def four_ranks(tmp_path_factory):
    yield from running_ranks(4, tmp_path_factory.mktemp("four") / "store")
