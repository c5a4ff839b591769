import subprocess
import threading

import pytest
import torch
from torch import cuda

MIB = 1 << 20
TOTAL = 40960 * MIB


def test_devices():
    assert cuda.is_available() and cuda.device_count() == torch.accelerator.device_count() == 2
    assert torch.accelerator.current_accelerator() == torch.device("cuda") and torch.backends.cuda.is_built()
    assert cuda.get_device_properties(1).total_memory == TOTAL and cuda.is_bf16_supported()
    assert tuple(map(int, torch.version.cuda.split("."))) >= (12, 0) and cuda.can_device_access_peer(0, 1)
    assert torch.accelerator.get_device_capability()["supported_dtypes"] >= {torch.float32, torch.bfloat16}
    with cuda.device(1):
        assert cuda.current_device() == torch.accelerator.current_device_index() == 1
        handle = cuda.current_blas_handle()
    assert cuda.current_device() == 0 and cuda.current_blas_handle() != handle


def test_streams_come_from_a_pool_per_device_and_priority():
    streams = [cuda.Stream() for _ in range(33)]
    assert len(set(streams)) == 32 and streams[0] == streams[32]
    assert cuda.Stream(priority=-1).priority == -1 and cuda.Stream(1).device.index == 1
    assert cuda.default_stream(1).cuda_stream == 0 and cuda.default_stream(0) != cuda.default_stream(1)


def test_external_and_neutral_streams():
    side = cuda.Stream()
    with cuda.stream(cuda.ExternalStream(side.cuda_stream)):
        assert cuda.current_stream().cuda_stream == side.cuda_stream == side.native_handle
    with torch.Stream("cuda") as neutral:
        assert cuda.current_stream().stream_id == neutral.stream_id
    neutral.wait_event(side.record_event())
    side.wait_event(neutral.record_event())
    neutral.wait_stream(side)
    side.wait_stream(neutral)
    with side:
        assert cuda.current_stream() == side
    assert cuda.current_stream() == cuda.default_stream() == cuda.get_stream_from_external(0)


def test_current_device_and_stream_are_per_thread():
    side, seen = cuda.Stream(1), []
    with cuda.stream(side):
        assert torch.ones(1, device="cuda").device.index == 1
        thread = threading.Thread(target=lambda: seen.append(cuda.current_stream()))
        thread.start()
        thread.join()
    assert seen == [cuda.default_stream(0)]


def test_backward_runs_on_the_forward_stream():
    side, seen = cuda.Stream(), []
    with cuda.stream(side):
        y = torch.ones(4, device="cuda", requires_grad=True).sin()
        y.register_hook(lambda _: seen.append((cuda.current_stream(), threading.get_ident())))
        y.sum().backward()
    assert seen[0][0] == side and seen[0][1] != threading.get_ident()


def test_sleeping_keeps_a_stream_busy_until_the_host_waits():
    side, start, end = cuda.Stream(), cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
    start.record()
    cuda._sleep(10**12)
    end.record()
    side.wait_event(end)
    assert start.query() and not end.query() and not side.query()
    end.synchronize()
    assert end.query() and side.query() and start.elapsed_time(end) > 600_000
    with pytest.raises(ValueError, match="enable_timing"):
        side.record_event().elapsed_time(end)


WAITS = {
    "item": lambda x: x[0].item(),
    "download": lambda x: x.cpu(),
    "upload": lambda x: torch.ones(2).cuda(),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "host_indices": lambda x: x[[0, 1]],
    "fill_with_tensor": lambda x: x.masked_fill(x > 0, x[0]),
    "unique": lambda x: x.unique(),
    "repeats": lambda x: x.repeat_interleave(x.long()),
}
DOES_NOT_WAIT = {
    "download": lambda x: x.to("cpu", non_blocking=True),
    "fill_by_mask": lambda x: x.__setitem__(x > 0, 1),
    "device_indices": lambda x: x[x.long()],
    "known_repeats": lambda x: x.repeat_interleave(x.long(), output_size=4),
    "other_device": lambda x: x.cuda(1),
    "one_hot": lambda x: torch.nn.functional.one_hot(x.long(), 3),
}


@pytest.fixture
def synchronizing_is_an_error():
    cuda.set_sync_debug_mode("error")
    yield
    cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("name", WAITS)
def test_call_that_waits(name, synchronizing_is_an_error):
    with pytest.raises(RuntimeError, match="called a synchronizing CUDA operation"):
        WAITS[name](torch.ones(4, device="cuda"))


@pytest.mark.parametrize("name", DOES_NOT_WAIT)
def test_call_that_does_not_wait(name, synchronizing_is_an_error):
    DOES_NOT_WAIT[name](torch.ones(4, device="cuda"))
    assert cuda.get_sync_debug_mode() == 2


def test_pinned_memory():
    host = torch.arange(4.0).pin_memory()
    assert host.is_pinned() and host[1:].is_pinned() and not torch.ones(1).is_pinned()
    assert host.to("cuda", non_blocking=True).to("cpu", non_blocking=True).is_pinned()
    assert cuda.host_memory_stats()["active_bytes.current"] >= 16
    registered = torch.ones(8)
    cuda.check_error(cuda.cudart().cudaHostRegister(registered.data_ptr(), 32, 0))
    assert registered.is_pinned()
    cuda.check_error(cuda.cudart().cudaHostUnregister(registered.data_ptr()))
    assert not registered.is_pinned()


def test_statistics_agree_with_each_other():
    cuda.empty_cache()
    cuda.reset_peak_memory_stats(1)
    before = cuda.memory_allocated(1)
    small, large = (torch.empty(size, dtype=torch.uint8, device="cuda:1") for size in (1, 30 * MIB))
    assert cuda.memory_allocated(1) == torch.accelerator.memory_allocated(1) == before + 512 + 30 * MIB
    del large
    assert cuda.max_memory_allocated(1) - cuda.memory_allocated(1) == 30 * MIB
    reserved = cuda.memory_reserved(1)
    assert cuda.mem_get_info(1) == (TOTAL - reserved, TOTAL)
    assert reserved == sum(
        segment["total_size"] for segment in cuda.memory_snapshot() if segment["device"] == 1
    )
    cuda.empty_cache()
    assert cuda.memory_reserved(1) == reserved - 30 * MIB and "Allocated memory" in cuda.memory_summary(1)


def test_memory_is_limited():
    with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate 41.00 GiB.*gpucheck_sim_memory"):
        torch.empty(41 << 30, dtype=torch.uint8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        torch.ones(1, device="cuda").expand(1 << 20, 1 << 20) + 1
    cuda.empty_cache()
    cuda.set_per_process_memory_fraction((cuda.memory_reserved() + 200 * MIB) / TOTAL)
    try:
        half = torch.empty(110 * MIB, dtype=torch.uint8, device="cuda")
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty_like(half)
        del half
        assert torch.empty(190 * MIB, dtype=torch.uint8, device="cuda").is_cuda  # The cache makes room.
    finally:
        cuda.set_per_process_memory_fraction(1.0)


def test_each_stream_keeps_a_workspace_for_products():
    square = torch.ones(8, 8, device="cuda")
    torch._C._cuda_clearCublasWorkspaces()
    before = cuda.memory_allocated()
    for stream in (cuda.Stream(), cuda.current_stream(), cuda.current_stream()):
        stream.wait_stream(cuda.current_stream())
        with cuda.stream(stream):
            square @ square
    cuda.synchronize()
    assert cuda.memory_allocated() - before == 2 * 8_519_680
    torch._C._cuda_clearCublasWorkspaces()
    assert cuda.memory_allocated() == before


@pytest.mark.parametrize("recorded", [False, True])
def test_freed_block_returns_to_its_stream(recorded):
    owner, side = cuda.Stream(priority=-2), cuda.Stream(priority=-2)
    with cuda.stream(owner):
        x = torch.empty(1000, device="cuda")
    address = x.data_ptr()
    with cuda.stream(side):
        cuda._sleep(10**12)
        if recorded:
            x.record_stream(side)
        del x
        assert torch.empty(1000, device="cuda").data_ptr() != address
    with cuda.stream(owner):
        assert (torch.empty(1000, device="cuda").data_ptr() == address) != recorded
        side.synchronize()
        assert torch.empty(1000, device="cuda").data_ptr() == address


def test_private_pool_and_history():
    pool = cuda.MemPool()
    cuda.memory._record_memory_history()
    try:
        with cuda.use_mem_pool(pool):
            x = torch.empty(1000, device="cuda")
        (segment,) = pool.snapshot()
        trace = cuda.memory._snapshot()["device_traces"][0]
    finally:
        cuda.memory._record_memory_history(None)
    block = segment["blocks"][0]
    assert (block["address"], block["requested_size"]) == (x.data_ptr(), 4000)
    assert block["frames"][0]["name"] == "test_private_pool_and_history"
    assert ("alloc", x.data_ptr()) in [(entry["action"], entry["addr"]) for entry in trace]
    assert pool.use_count() == 1


def test_flags_and_annotations():
    with (
        torch.backends.cudnn.flags(enabled=True, benchmark=True),
        cuda.nvtx.range("step"),
        cuda.profiler.profile(),
    ):
        assert torch.backends.cudnn.benchmark and torch.backends.cudnn.version() > 90000
        torch.backends.cuda.cufft_plan_cache.clear()
    assert "simulated" in torch.__config__.show()


def test_nvidia_smi_lists_the_devices():
    def ask(*arguments):
        return subprocess.check_output(["nvidia-smi", *arguments], text=True).splitlines()

    second = torch.cuda.get_device_properties(1)
    assert ask("--list-gpus")[1:] == [f"GPU 1: {second.name} (UUID: GPU-{second.uuid})"]
    assert ask("--query-gpu=index,memory.total", "--format=csv") == [
        "index, memory.total [MiB]",
        "0, 40960 MiB",
        "1, 40960 MiB",
    ]
    assert ask("-i", "1", "--query-gpu=count,memory.total", "--format=csv,noheader,nounits") == ["2, 40960"]
    assert ask("--id=0", "--query-gpu=memory.free,utilization.gpu,fan.speed", "--format=csv,noheader") == [
        "40960 MiB, 0 %, [N/A]"
    ]
