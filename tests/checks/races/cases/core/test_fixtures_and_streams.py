"""Fixtures, other kinds of stream, and tensors that outlive a test. Model-labelled."""

import pytest
import torch


def forked():
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    return side


@pytest.fixture
def filling():
    with torch.cuda.stream(torch.cuda.Stream()):
        return torch.ones(8, device="cuda")  # earlier


def test_bug_fixture_leaves_its_stream_running(filling):
    filling.sum()  # expect: stream-race
    torch.cuda.synchronize()


@pytest.fixture
def cleared_afterwards():
    x = torch.ones(8, device="cuda")
    yield x
    x.zero_()  # expect: stream-race


def test_bug_teardown_overtakes_the_test(cleared_afterwards):
    with torch.cuda.stream(forked()):
        cleared_afterwards.sum()  # earlier


@pytest.fixture(scope="module")
def shared():
    return [torch.ones(8, device="cuda")]


def test_ok_leaves_work_behind(shared):
    with torch.cuda.stream(forked()):
        shared[0].add_(1)


def test_ok_starts_with_earlier_tests_ordered(shared):
    shared[0].add_(1)


def test_bug_frees_a_tensor_of_an_earlier_test(shared):
    with torch.cuda.stream(forked()):
        shared[0].sum()  # earlier
    shared[0] = None  # expect: reuse-race
    shared[0] = torch.ones(8, device="cuda")
    torch.cuda.synchronize()


def test_bug_external_stream():
    x = torch.ones(8, device="cuda")  # earlier
    with torch.cuda.stream(torch.cuda.ExternalStream(torch.cuda.Stream().cuda_stream)):
        x.add_(1)  # expect: stream-race
    torch.cuda.synchronize()


def test_ok_external_stream_is_the_stream_it_wraps():
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        x = torch.ones(8, device="cuda")
    with torch.cuda.stream(torch.cuda.ExternalStream(side.cuda_stream)):
        x.add_(1)


def test_bug_device_neutral_stream():
    x = torch.ones(8, device="cuda")  # earlier
    with torch.Stream(device="cuda"):
        x.add_(1)  # expect: stream-race
    torch.accelerator.synchronize()


@pytest.mark.parametrize("wait", ["stream.query", "event.query", "stream.synchronize", "event.synchronize"])
def test_ok_device_neutral_waits_by_the_host(wait):
    stream = torch.Stream(device="cuda")
    with stream:
        x = torch.ones(8, device="cuda")
    event = stream.record_event()
    while eval(wait)() is False:
        pass
    x.add_(1)


@pytest.mark.parametrize(
    "read_back",
    [torch.nonzero, torch.Tensor.tolist, repr, torch.unique, lambda x: x[x > 0], lambda x: bool(x[0])],
)
def test_ok_reading_back_drains_the_stream(read_back):
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.ones(8, device="cuda")
        read_back(torch.ones(2, device="cuda"))
    x.add_(1)


def test_ok_tensor_from_a_list_is_ready_at_once():
    x = torch.tensor([1.0, 2.0], device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        x.add_(1)
    torch.cuda.synchronize()


def test_ok_a_recorded_stream_waited_for_the_reader():
    x = torch.ones(8, device="cuda")
    reader, follower = forked(), forked()
    with torch.cuda.stream(reader):
        x.sum()
    follower.wait_stream(reader)
    x.record_stream(follower)
    del x
    torch.ones(8, device="cuda")


def test_bug_free_when_a_function_returns():
    def step():
        x = torch.ones(8, device="cuda")
        with torch.cuda.stream(forked()):
            return x.sum()  # earlier

    step()  # expect: reuse-race
    torch.ones(8, device="cuda")
    torch.cuda.synchronize()


def test_ok_training_on_a_side_stream():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU(), torch.nn.Linear(4, 1)).cuda()
    optimizer, main = torch.optim.Adam(model.parameters()), torch.cuda.current_stream()
    side = torch.cuda.Stream()
    for _ in range(3):
        side.wait_stream(main)
        with torch.cuda.stream(side):
            model(torch.ones(2, 4, device="cuda")).sum().backward()
        main.wait_stream(side)
        optimizer.step()
        optimizer.zero_grad()


def test_bug_newer_use_is_freed_first():
    tensors, events = [torch.ones(8, device="cuda") for _ in range(2)], []
    with torch.cuda.stream(side := forked()):
        for index in range(2):
            tensors[index].add_(1)  # earlier
            events.append(side.record_event())
    while tensors:
        tensors.pop()  # expect: reuse-race
    events[0].wait()
    torch.ones(8, device="cuda")
