"""What CUDA's kernels refuse, each beside a twin that they accept. It passes over nullcuda too."""

import pytest
import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32, float64, int8, int32, int64, uint8
from torch.nn.attention import SDPBackend, sdpa_kernel

FLASH, EFFICIENT = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION


def gpu(*shape, dtype=float32, device="cuda"):
    return torch.ones(shape).to(dtype).to(device)


def longs(*shape):
    return gpu(*shape, dtype=int64)


def leaf(*shape):
    return gpu(*shape).requires_grad_()


def attend(backend, dtype, width=64, keys=8, **options):
    key = gpu(1, 2, keys, width, dtype=dtype)
    with sdpa_kernel(backend):
        F.scaled_dot_product_attention(gpu(1, 2, 8, width, dtype=dtype), key, key, **options)


def resize(dtype, size):
    F.interpolate(gpu(1, 3, 4, 4, dtype=dtype), size, mode="bilinear")


def scale_eights():
    eights = gpu(16, 16, dtype=torch.float8_e4m3fn)
    torch._scaled_mm(eights, eights.t(), gpu(), gpu(), out_dtype=bfloat16)


def ctc(targets, input_length=5):
    return F.ctc_loss(leaf(5, 1, 3).log_softmax(2), targets, [input_length], [2])


NO_KERNEL, DEVICES = "No available kernel", "Expected all tensors to be on the same device"
REFUSED = {
    "mm": (
        "\"addmm_cuda\" not implemented for 'Long'",
        lambda: longs(2, 2) @ longs(2, 2),
        lambda: longs(0, 2) @ longs(2, 2),
    ),
    "in_place": (
        "\"baddbmm_cuda\" not implemented for 'Long'",
        lambda: longs(2, 2, 2).baddbmm_(longs(2, 2, 2), longs(2, 2, 2), beta=2),
        lambda: gpu(2, 2, 2).baddbmm_(gpu(2, 2, 2), gpu(2, 2, 2), beta=2),
    ),
    "out": (
        "\"baddbmm_cuda\" not implemented for 'Long'",
        lambda: torch.bmm(longs(2, 2, 2), longs(2, 2, 2), out=longs(0)),
        lambda: torch.einsum("ij,ij->ij", longs(2, 2), longs(2, 2)),
    ),
    "convolution": (
        "not implemented for 'Int'",
        lambda: F.conv2d(*[gpu(1, 1, 2, 2, dtype=int32)] * 2),
        lambda: F.conv2d(*[gpu(1, 1, 2, 2)] * 2),
    ),
    "resize": ("not implemented for 'Byte'", lambda: resize(uint8, 2), lambda: resize(uint8, 4)),
    "both_lack_half": (
        "\"cdist_cuda\" not implemented for 'Half'",
        lambda: torch.cdist(*[gpu(2, 2, dtype=float16)] * 2),
        lambda: torch.cdist(*[gpu(32, 2, dtype=float16)] * 2),
    ),
    "mixed_types": (
        "expected scalar type BFloat16 but found Float",
        lambda: F.layer_norm(gpu(2, 4, dtype=bfloat16), [4], gpu(4), gpu(4)),
        lambda: F.batch_norm(gpu(2, 4, dtype=float16), gpu(4), gpu(4), *[gpu(4, dtype=float16)] * 2),
    ),
    "only_on_the_cpu": (
        "Could not run 'aten::histogram.bin_ct' with arguments from the 'CUDA' backend",
        lambda: torch.histogram(gpu(4), 2),
        lambda: longs(4).histc(2, 0.0, 2.0),
    ),
    "capability": ("compute capability >= 9.0 or 8.9", scale_eights, lambda: gpu(2).to(torch.float8_e5m2)),
    "few_rows": (
        "greater than 16",
        lambda: torch._int_mm(*[gpu(8, 8, dtype=int8)] * 2),
        lambda: longs(2) // torch.zeros(2, dtype=int64).cuda(),
    ),
    "cpu_bound": (DEVICES, lambda: gpu(2).clamp_(min=torch.tensor(0.0)), lambda: gpu(2) * torch.tensor(2.0)),
    "cpu_index": (DEVICES, lambda: gpu(3).index_select(0, torch.tensor(0)), lambda: gpu(3)[torch.tensor(0)]),
    "cpu_target": (
        DEVICES,
        lambda: F.mse_loss(gpu(), torch.tensor(0.0)),
        lambda: gpu(2).masked_fill(gpu(2, dtype=torch.bool), gpu(device="cuda:1")),
    ),
    "cpu_filled": (
        "same device",
        lambda: torch.zeros(2).masked_fill_(torch.ones(2).bool(), gpu()),
        lambda: torch.zeros(2).fill_(gpu()),
    ),
    "flash_type": (NO_KERNEL, lambda: attend(FLASH, float32), lambda: attend(FLASH, float16)),
    "flash_causal": (
        NO_KERNEL,
        lambda: attend(FLASH, float16, keys=16, is_causal=True),
        lambda: attend(EFFICIENT, float16, keys=16, is_causal=True),
    ),
    "efficient_type": (NO_KERNEL, lambda: attend(EFFICIENT, float64), lambda: attend(EFFICIENT, float32, 4)),
    "efficient_width": (
        NO_KERNEL,
        lambda: attend(EFFICIENT, float16, 12),
        lambda: attend(FLASH, float16, 12),
    ),
}
NONDETERMINISTIC = {
    "adaptive_avg_pool2d_backward_cuda": (
        lambda: F.adaptive_avg_pool2d(leaf(1, 1, 4, 4), 2).sum().backward(),
        lambda: F.adaptive_avg_pool2d(leaf(1, 1, 4, 4), 1).sum().backward(),
    ),
    "nll_loss2d_forward_out_cuda_template": (
        lambda: F.cross_entropy(gpu(1, 3, 2, 2), longs(1, 2, 2)),
        lambda: F.cross_entropy(gpu(1, 3, 2, 2), longs(1, 2, 2), reduction="none"),
    ),
    "ctc_loss_backward_gpu": (lambda: ctc(longs(2)).backward(), lambda: ctc(longs(2))),
    "median CUDA with indices output": (lambda: gpu(4).median(0), lambda: gpu(4).median()),
}


@pytest.fixture(autouse=True)
def without_cudnn():
    with torch.backends.cudnn.flags(enabled=False):
        yield


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", REFUSED)
def test_refused_beside_its_twin(name):
    if name == "only_on_the_cpu" and torch.__version__ >= "2.15":
        pytest.skip("a newer torch may have gained the kernel, so the simulator runs it")
    message, call, twin = REFUSED[name]
    twin()
    with pytest.raises(RuntimeError, match=message):
        call()


@pytest.mark.parametrize("kernel", NONDETERMINISTIC)
def test_deterministic_mode(kernel):
    call, twin = NONDETERMINISTIC[kernel]
    call()
    try:
        torch._C._set_deterministic_algorithms(True)
        twin()
        with pytest.raises(RuntimeError, match=f"{kernel} does not have a deterministic implementation"):
            call()
        torch._C._set_deterministic_algorithms(True, warn_only=True)
        with pytest.warns(UserWarning, match=kernel):
            call()
    finally:
        torch._C._set_deterministic_algorithms(False)


def test_libraries_say_what_they_take():
    kernels, half = torch.backends.cuda, gpu(1, 2, 8, 64, dtype=float16)
    plain, masked = (
        kernels.SDPAParams(half, half, half, mask, 0, False, False) for mask in (None, half[..., :8])
    )
    assert kernels.is_flash_attention_available() and kernels.can_use_flash_attention(plain)
    assert kernels.can_use_efficient_attention(masked) and not kernels.can_use_flash_attention(masked)
    with torch.backends.cudnn.flags(enabled=True):
        assert torch.backends.cudnn.is_acceptable(half) and not torch.backends.cudnn.is_acceptable(longs(2))
