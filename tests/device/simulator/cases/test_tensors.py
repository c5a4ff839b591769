import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close


def test_views_out_arguments_and_masks():
    x = torch.arange(6.0, device="cuda")
    assert x.is_cuda and x.device == torch.device("cuda:0") and x.type() == "torch.cuda.FloatTensor"
    x.view(2, 3)[1] = 0
    out = torch.empty(0, device="cuda")
    assert torch.add(x, 1, out=out) is out and out.tolist() == [1, 2, 3, 1, 1, 1]
    assert x[x > 0].tolist() == [1, 2]
    assert repr(x[:2]) == "tensor([0., 1.], device='cuda:0')"


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_mixed_devices_fail(other):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2, device=other)


def test_mistakes_fail_as_on_a_gpu():
    x = torch.ones(2, device="cuda")
    with pytest.raises(TypeError, match="cuda"):
        x.numpy()
    with pytest.raises(torch.AcceleratorError, match="invalid device ordinal"):
        torch.ones(1, device="cuda:7")
    with pytest.raises(RuntimeError, match="indices should be either on cpu or on the same device"):
        torch.ones(2)[x.long()]
    with pytest.raises(RuntimeError, match="indices should be either on cpu or on the same device"):
        x[x.long().to("cuda:1")]
    with pytest.raises(RuntimeError, match="same device"):
        x[[0, 1]] = torch.ones(2)
    with pytest.raises(RuntimeError, match="same device"):
        torch.tensor(1.0).add_(x[0])
    with pytest.raises(RuntimeError, match="same device|should be the same"):
        F.conv1d(torch.ones(1, 1, 4, device="cuda"), torch.ones(1, 1, 2))
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.rand(2, device="cuda", generator=torch.Generator())
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.rand(2, generator=torch.Generator("cuda"))
    with pytest.raises(NotImplementedError, match="Cannot copy out of meta tensor"):
        torch.ones(2, device="meta").cuda()


def test_cpu_scalars_and_indices_mix_with_the_device():
    x = torch.arange(4.0, device="cuda")
    assert (x * torch.tensor(2.0))[torch.tensor([1, 3])].tolist() == [2, 6]
    x[torch.tensor([True, False, False, False])] = 7
    assert x[0] == 7 and (torch.tensor(2.0) * x).is_cuda


def test_copies_and_files_keep_the_device():
    x = torch.arange(4.0, device="cuda:1")
    file = io.BytesIO()
    torch.save({"x": x, "view": x[2:]}, file)
    for clone in (
        copy.deepcopy(x),
        pickle.loads(pickle.dumps(x)),
        torch.load(io.BytesIO(file.getvalue()))["x"],
    ):
        assert_close(clone, x)
    moved = torch.load(io.BytesIO(file.getvalue()), map_location="cuda:0")
    assert moved["view"].data_ptr() == moved["x"].data_ptr() + 8 and moved["x"].device.index == 0


def test_files_in_the_legacy_format(tmp_path):
    x = torch.arange(4.0, device="cuda")
    torch.save(x, tmp_path / "x.pt", _use_new_zipfile_serialization=False)
    assert_close(torch.load(tmp_path / "x.pt", weights_only=False), x)


def test_resizing_storage():
    x = torch.arange(4.0, device="cuda")
    x.untyped_storage().resize_(32)
    assert x.tolist() == [0, 1, 2, 3]
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        x + 1
    x.untyped_storage().resize_(16)
    assert x.fill_(2).sum().item() == 8 and x.resize_(100)[:4].tolist() == [2] * 4


@pytest.mark.filterwarnings("ignore")
def test_legacy_types():
    assert torch.cuda.FloatTensor([1, 2]).sum().item() == 3
    assert torch.ones(2).type(torch.cuda.HalfTensor).dtype == torch.half
    assert isinstance(torch.ones(2, dtype=torch.long).type("torch.cuda.LongTensor"), torch.cuda.LongTensor)
    assert torch.cuda.FloatStorage(3).is_cuda and torch.ones(2, device="cuda").new(3).is_cuda


def test_default_device_and_dlpack():
    with torch.device("cuda:1"):
        x = torch.tensor([1.0, 2.0])
    assert x.device.index == 1
    x = x.cuda(0)
    assert torch.from_dlpack(x).data_ptr() == x.data_ptr() == x.__cuda_array_interface__["data"][0]


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
def test_half_precision(dtype):
    x = torch.linspace(0, 1, 64).view(8, 8)
    half = x.to("cuda", dtype)
    for compute in (
        lambda t: t @ t,
        lambda t: F.avg_pool3d(t.view(1, 4, 4, 4), 2),
        lambda t: F.conv2d(t[None, None], t[None, None, :2, :2]),
        lambda t: F.interpolate(t[None, None], scale_factor=0.5, mode="bilinear", antialias=True),
    ):
        assert_close(compute(half), compute(x).to("cuda", dtype), atol=0.05, rtol=0.05)
    assert_close(torch.mm(half, half, out_dtype=torch.float32), half.float() @ half.float())
    wide = torch.empty(8, 8, device="cuda")
    assert_close(torch.mm(half, half, out_dtype=torch.float32, out=wide), half.float() @ half.float())
    assert half.softmax(0, dtype=torch.float32).dtype == torch.float32


def test_operators_that_only_a_gpu_has_for_these_types():
    assert torch.histc(torch.tensor([0, 1, 1, 3], device="cuda"), bins=4, min=0, max=3).tolist() == [
        1,
        2,
        0,
        1,
    ]
    assert torch.fft.rfft(torch.ones(8, device="cuda", dtype=torch.half))[0].real == 8


def test_a_long_norm_is_as_accurate_as_on_a_gpu():
    assert torch.full((1 << 22,), 0.1, device="cuda").norm().item() == pytest.approx(204.8, rel=1e-6)


def test_each_device_has_its_own_random_numbers():
    torch.manual_seed(1)
    on_host, host_state = torch.rand(8), torch.get_rng_state()
    first, state = torch.rand(8, device="cuda"), torch.cuda.get_rng_state()
    second = F.dropout(torch.ones(64, device="cuda"))
    assert not first.cpu().equal(on_host) and torch.get_rng_state().equal(host_state)
    assert first.equal(torch.rand(8, device="cuda:1").cuda(0))
    torch.cuda.set_rng_state(state)
    assert F.dropout(torch.ones(64, device="cuda")).equal(second)
    assert state.view(torch.int64).tolist() == [1, 4]


def test_generators_are_seeded_cloned_and_pickled():
    generator = torch.Generator("cuda").manual_seed(3)
    torch.randn(4, device="cuda", generator=generator)
    twins = (generator.clone_state(), copy.deepcopy(generator), generator)
    assert len({tuple(torch.randperm(20, device="cuda", generator=twin).tolist()) for twin in twins}) == 1


def test_function_transforms():
    x = torch.arange(6.0, device="cuda").view(3, 2)
    assert_close(torch.vmap(torch.func.grad(lambda row: row.square().sum()))(x), 2 * x)
    assert_close(torch.func.jvp(torch.sin, (x,), (torch.ones_like(x),))[1], x.cos())
    assert torch.autograd.gradgradcheck(torch.tanh, x.double().requires_grad_())


def test_jagged_tensors():
    rows = [torch.ones(2, 3, device="cuda"), torch.ones(1, 3, device="cuda")]
    assert (torch.nested.nested_tensor(rows, layout=torch.jagged) * 2).values().sum() == 18


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_widened_results_have_the_type_that_a_gpu_gives():
    halves = torch.tensor([1 + 1j, 4j], device="cuda").chalf()
    assert halves.sum().dtype == halves.real.sum(dtype=torch.chalf).dtype == halves.exp().dtype == torch.chalf
    assert halves.sum().cfloat().item() == 1 + 5j and (halves / halves.cdouble()).dtype == torch.cdouble
    flags = torch.tensor([True, False, True], device="cuda")
    assert flags.abs().equal(flags) and flags.median().dtype == torch.bool


def test_a_bias_with_a_fused_kernel_of_its_own():
    from torch.nn.attention.bias import causal_lower_right

    query, key = (torch.randn(1, 1, length, 8, device="cuda").half() for length in (2, 4))
    mask = torch.ones(2, 4, dtype=torch.bool, device="cuda").tril(2)
    expected = F.scaled_dot_product_attention(query, key, key, mask)
    assert_close(F.scaled_dot_product_attention(query, key, key, causal_lower_right(2, 4)), expected)
