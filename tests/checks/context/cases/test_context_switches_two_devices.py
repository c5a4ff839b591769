"""The blamed line for each kind of setting, also among calls that are innocent. Model-labelled."""

import contextlib
import threading

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

matmul = torch.backends.cuda.matmul
UNFINISHED = []


@pytest.fixture(scope="module", autouse=True)
def contain_leaks():
    stream = torch.cuda.current_stream()
    yield
    while UNFINISHED:
        UNFINISHED.pop().close()
    torch.set_grad_enabled(True)
    torch.backends.cudnn.benchmark = torch.backends.cudnn.deterministic = False
    torch.backends.cudnn.allow_tf32 = matmul.allow_fp16_reduced_precision_reduction = True
    torch.backends.cuda.enable_math_sdp(True)
    torch.set_default_dtype(torch.float32)
    torch.set_anomaly_enabled(False)
    torch.cuda.set_sync_debug_mode(0)
    torch.cuda.set_stream(torch.cuda.default_stream(1))
    torch.cuda.set_stream(stream)


def test_ok_every_context_manager():
    with (
        torch.backends.cudnn.flags(enabled=False, benchmark=True, allow_tf32=False),
        sdpa_kernel(SDPBackend.MATH),
    ):
        with torch.autocast("cpu", dtype=torch.float16), torch.set_grad_enabled(False):
            with torch.autograd.set_detect_anomaly(True), torch.cuda.device(1), torch.Stream("cuda"):
                assert torch.backends.cudnn.benchmark


def test_ok_saved_and_restored_by_hand():
    precision, device = torch.get_float32_matmul_precision(), torch.get_default_device()
    torch.set_float32_matmul_precision("medium")
    torch.set_default_device("cuda")
    torch.set_float32_matmul_precision(precision)
    torch.set_default_device(device)


def test_ok_another_thread_has_its_own_state():
    def work():
        torch.set_grad_enabled(False)
        torch.cuda.set_stream(torch.cuda.Stream(1))

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


@pytest.fixture(scope="module", params=[torch.float64, torch.bfloat16])
def default_dtype(request):
    torch.set_default_dtype(request.param)
    yield request.param
    torch.set_default_dtype(torch.float32)


def test_ok_module_fixture_changes_its_parameter_during_setup(default_dtype):
    assert torch.ones(1).dtype == default_dtype


def test_bug_two_assignments_are_two_findings():
    torch.backends.cudnn.benchmark = True  # expect: state-leak
    matmul.allow_fp16_reduced_precision_reduction = False  # expect: state-leak


def test_bug_the_new_precision_interface():
    torch.backends.cudnn.conv.fp32_precision = "ieee"  # expect: state-leak


def test_bug_attention_backend():
    torch.backends.cuda.enable_math_sdp(False)  # expect: state-leak


def test_bug_a_thread_changes_a_setting_of_the_process():
    def work():
        torch.backends.cudnn.deterministic = True  # expect: state-leak

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def test_bug_debug_modes():
    torch.autograd.set_detect_anomaly(True)  # expect: state-leak
    torch.cuda.set_sync_debug_mode("warn")  # expect: state-leak


def test_bug_later_blocks_do_not_take_the_blame():
    for _ in range(100):  # Enough for the interpreter to specialise the calls.
        with torch.no_grad():
            pass
    torch.set_grad_enabled(False)  # expect: state-leak
    for _ in range(100):
        with torch.enable_grad(), torch.no_grad():
            pass


def batches():
    with torch.autocast("cuda"):  # expect: state-leak
        yield 1


def test_bug_generator_is_left_inside_autocast():
    UNFINISHED.append(batches())
    next(UNFINISHED[-1])


@contextlib.contextmanager
def on(stream):
    previous = torch.cuda.current_stream()
    torch.cuda.set_stream(stream)
    try:
        yield
    finally:
        torch.cuda.set_stream(previous)


def test_bug_stream_is_set_before_well_behaved_blocks():
    torch.accelerator.set_stream(torch.cuda.Stream())  # expect: stream-leak
    with on(torch.cuda.Stream()), torch.cuda.stream(torch.cuda.Stream()):
        pass


def test_bug_stream_of_a_device_that_is_not_current():
    with torch.cuda.device(1):
        torch.cuda.set_stream(torch.cuda.Stream())  # expect: stream-leak


def predictions():
    with torch.inference_mode():  # expect: state-leak
        yield 1


def test_bug_generator_is_left_inside_inference_mode():
    UNFINISHED.append(predictions())
    next(UNFINISHED[-1])
