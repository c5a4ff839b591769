"""What orders a replay: its own device's stream, external events and pools. Model-labelled."""

import torch
from torch import cuda


def ones(device="cuda"):
    return torch.ones(8, device=device)


def capture(function, **options):
    graph = cuda.CUDAGraph()
    with cuda.graph(graph, **options):
        return graph, function()


def replay_from_another_device(stream):
    values = ones("cuda:1")
    with cuda.device(1):
        graph, doubled = capture(lambda: values * 2, stream=cuda.Stream())
    with cuda.stream(stream):
        values.add_(1)  # earlier
    graph.replay()  # expect: stream-race
    cuda.synchronize(1)


def test_bug_input_written_on_a_side_stream_of_the_graphs_device():
    replay_from_another_device(cuda.Stream(1))


def test_ok_replay_runs_on_the_graphs_own_device():
    replay_from_another_device(None)


def read_after_an_external_record(which):
    values, ready, side = ones(), cuda.Event(external=True), cuda.Stream()
    graph, results = capture(lambda: (values * 2, ready.record(), values * 3))
    graph.replay()  # earlier
    side.wait_event(ready)
    with cuda.stream(side):
        results[which].sum()  # expect: stream-race
    cuda.synchronize()


def test_bug_result_written_after_the_record():
    read_after_an_external_record(2)


def test_ok_result_written_before_the_record():
    read_after_an_external_record(0)


def replay_with_an_external_wait(reads_first):
    values, filled, side = ones(), cuda.Event(external=True), cuda.Stream()
    filled.record()
    graph, kept = capture(lambda: (values * 2 if reads_first else None, filled.wait(), values * 2))
    with cuda.stream(side):
        values.add_(1)  # earlier
        filled.record()
    graph.replay()  # expect: stream-race
    cuda.synchronize()


def test_bug_graph_also_reads_before_its_wait():
    replay_with_an_external_wait(reads_first=True)


def test_ok_graph_waits_at_each_replay():
    replay_with_an_external_wait(reads_first=False)


def replay_side_by_side(shares):
    left, right, side = ones(), ones(), cuda.Stream()
    first, one = capture(lambda: (left * 2).sum())
    second, two = capture(lambda: (right * 3).sum(), pool=first.pool() if shares else None)
    with cuda.stream(side):
        first.replay()  # earlier
    second.replay()  # expect: stream-race
    cuda.synchronize()


def test_bug_graphs_of_one_pool_run_at_once():
    replay_side_by_side(shares=True)


def test_ok_graphs_with_their_own_pools():
    replay_side_by_side(shares=False)


def allocate_after_a_free(in_the_pool):
    pool, other, side = cuda.MemPool(), cuda.MemPool(), cuda.Stream()
    with cuda.use_mem_pool(pool):
        values = ones()
    side.wait_stream(cuda.current_stream())
    with cuda.stream(side):
        total = values.sum()  # earlier
    del values  # expect: reuse-race
    with cuda.use_mem_pool(pool if in_the_pool else other):
        made = ones()
    cuda.synchronize()
    del made


def test_bug_block_reused_within_its_pool():
    allocate_after_a_free(in_the_pool=True)


def test_ok_another_pool_cannot_take_the_block():
    allocate_after_a_free(in_the_pool=False)
