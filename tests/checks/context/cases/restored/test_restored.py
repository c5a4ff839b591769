"""Run with gpucheck_restore_state, and a low threshold."""

import torch

KEPT = []


def test_leaks_everything():
    KEPT.append(torch.ones(1024, device="cuda"))
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    torch.cuda.set_stream(torch.cuda.Stream(0))
    torch.cuda.set_stream(torch.cuda.Stream(1))
    torch.set_default_device("cuda")
    torch.set_default_dtype(torch.float16)
    torch.set_autocast_enabled("cuda", True)
    torch.set_grad_enabled(False)


def test_starts_afresh():
    assert torch.get_float32_matmul_precision() == "highest"
    assert torch.backends.cudnn.allow_tf32
    assert torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction
    assert torch.cuda.current_device() == 0
    assert all(torch.cuda.current_stream(index) == torch.cuda.default_stream(index) for index in (0, 1))
    assert (torch.ones(1).device.type, torch.ones(1).dtype) == ("cpu", torch.float32)
    assert torch.is_grad_enabled()
    assert not torch.is_autocast_enabled("cuda")
