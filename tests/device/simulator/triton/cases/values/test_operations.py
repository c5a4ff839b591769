"""Triton's operations on the engine give what torch's give on the CPU, for each type."""

import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close
from triton.language.extra import libdevice

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
FLOAT8 = [torch.float8_e5m2] + [torch.float8_e4m3fn] * (torch.cuda.get_device_capability() >= (8, 9))
SIZE = tl.constexpr(256)


def numbers(dtype, *shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_floating_point:
        return (torch.randn(shape, generator=generator) * 3).to(dtype)
    limits = torch.iinfo(dtype)
    return torch.randint(limits.min + 1, limits.max, shape, generator=generator, dtype=dtype)


def results_of(kernel, expected, *inputs, **options):
    out = torch.zeros_like(expected, device="cuda")
    kernel[(1,)](*(each.cuda() for each in inputs), out, **options)
    return out.cpu()


@triton.jit
def store_all(out, results):
    for row in tl.static_range(len(results)):
        tl.store(out + row * SIZE + tl.arange(0, SIZE), results[row])


@triton.jit
def both(a, b):
    return tl.load(a + tl.arange(0, SIZE)), tl.load(b + tl.arange(0, SIZE))


@triton.jit
def of_any_type(a, b, out):
    x, y = both(a, b)
    moved = tl.reshape(tl.trans(tl.reshape(x, 8, 32)), SIZE)
    arithmetic = x + y, x - y, x * y, -x, tl.abs(x), tl.minimum(x, y), tl.maximum(x, y), tl.where(x < y, x, y)
    store_all(out, arithmetic + (x >= y, x != y, moved, tl.flip(x, 0), tl.max(x, 0), tl.argmin(y, 0) % 128))


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_exact_operations(dtype):
    x, y = numbers(dtype, 2, 256)
    rows = [x + y, x - y, x * y, -x, x.abs(), x.minimum(y), x.maximum(y), x.where(x < y, y), x >= y, x != y]
    rows += [x.view(8, 32).t().flatten(), x.flip(0), x.max(), y.argmin() % 128]
    expected = torch.stack([row.to(dtype).expand(256) for row in rows])
    assert_close(results_of(of_any_type, expected, x, y), expected, rtol=0, atol=0)


@triton.jit
def of_integers(a, b, out):
    x, y = both(a, b)
    y |= 1
    store_all(out, (x // y, x % y, x & y, x ^ ~y, x << (y & 7), x >> (y & 7), tl.sum(x, 0), tl.cumsum(x, 0)))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_operations(dtype):
    x, y = numbers(dtype, 2, 256)
    y |= 1
    rows = [x.div(y, rounding_mode="trunc"), x.fmod(y), x & y, x ^ ~y, x << (y & 7), x >> (y & 7), x.sum()]
    expected = torch.stack([row.to(dtype).expand(256) for row in (*rows, x.cumsum(0))])
    assert_close(results_of(of_integers, expected, x, y), expected, rtol=0, atol=0)


@triton.jit
def of_floats(a, b, out):
    x, y = both(a, b)
    z = tl.abs(x)
    own = x / y, tl.exp(x), tl.log(z), tl.sqrt(z), tl.rsqrt(z), tl.sin(x), tl.cos(x), tl.erf(x), tl.sigmoid(x)
    from_library = libdevice.tanh(x), libdevice.pow(z, y), libdevice.log1p(z), libdevice.atan2(x, y)
    store_all(out, own + from_library + (tl.floor(x), tl.fma(x, y, z), tl.sum(z, 0), tl.cumsum(z, 0)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_functions(dtype):
    x, y = numbers(dtype, 2, 256).double()
    z = x.abs()
    rows = [
        x / y,
        x.exp(),
        z.log(),
        z.sqrt(),
        z.rsqrt(),
        x.sin(),
        x.cos(),
        x.erf(),
        x.sigmoid(),
        x.tanh(),
        z**y,
    ]
    rows += [z.log1p(), x.atan2(y), x.floor(), x * y + z, z.sum(), z.cumsum(0)]
    expected, tolerance = (
        torch.stack([row.to(dtype).expand(256) for row in rows]),
        16 * torch.finfo(dtype).eps,
    )
    assert_close(
        results_of(of_floats, expected, x.to(dtype), y.to(dtype)), expected, rtol=tolerance, atol=tolerance
    )


@triton.jit
def convert(source, targets):
    x = tl.load(source + tl.arange(0, SIZE))
    for at in tl.static_range(len(targets)):
        tl.store(targets[at] + tl.arange(0, SIZE), x.to(targets[at].dtype.element_ty))


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS + FLOAT8)
def test_conversions(dtype):
    x = numbers(dtype, 256)
    kinds = [torch.float32, torch.float16] if dtype in FLOAT8 else FLOATS + INTEGERS
    if dtype in FLOATS:
        # Torch leaves it to the CPU what a negative number becomes in an unsigned type.
        # Triton rounds a float twice on its way to eight bits.
        kinds = [kind for kind in kinds if kind != torch.uint8] + FLOAT8[1:] * (dtype.itemsize == 2)
    targets = tuple(torch.empty(256, dtype=kind, device="cuda") for kind in kinds)
    convert[(1,)](x.cuda(), targets)
    for target in targets:
        assert_close(
            target.cpu().double(), x.to(target.dtype).double(), rtol=0, atol=0, msg=str(target.dtype)
        )


@triton.jit
def product(a, b, out, PRECISION: tl.constexpr):
    rows, inner, columns = tl.arange(0, 64)[:, None], tl.arange(0, 32), tl.arange(0, 32)[None, :]
    total = tl.zeros((64, 32), out.dtype.element_ty)
    for start in range(0, 128, 32):
        left = tl.load(a + rows * 128 + start + inner[None, :])
        right = tl.load(b + (start + inner[:, None]) * 32 + columns)
        total = tl.dot(left, right, total, PRECISION, out_dtype=total.dtype)
    tl.store(out + rows * 32 + columns, total)


@pytest.mark.parametrize(
    ("dtype", "total", "precision"),
    [
        *((dtype, torch.float32, None) for dtype in FLOATS[:3] + FLOAT8),
        (torch.float32, torch.float32, "ieee"),
        (torch.float16, torch.float16, None),
        (torch.float64, torch.float64, None),
        (torch.int8, torch.int32, None),
    ],
)
def test_matrix_product(dtype, total, precision):
    """Small whole numbers, so that no order of summing rounds."""
    a, b = (
        numbers(torch.int8, *shape, seed=seed) % 9 - 4 for seed, shape in enumerate([(64, 128), (128, 32)])
    )
    expected = (a.double() @ b.double()).to(total)
    found = results_of(product, expected, a.to(dtype), b.to(dtype), PRECISION=precision)
    assert_close(found, expected, rtol=0, atol=0)


@triton.jit
def scatter(a, b, out):
    x, index = both(a, b)
    tl.atomic_add(out + index, x)
    if x.dtype.primitive_bitwidth >= 32:
        tl.atomic_max(out + 8 + index, x)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int32, torch.int64])
def test_atomics(dtype):
    x, index = (numbers(torch.int8, 256) % 9 - 4).to(dtype), numbers(torch.int64, 256, seed=1) % 8
    highest = torch.zeros(8, dtype=dtype).scatter_reduce(0, index, x, "amax") * (dtype.itemsize >= 4)
    expected = torch.cat([torch.zeros(8, dtype=dtype).index_add(0, index, x), highest])
    assert_close(results_of(scatter, expected, x, index), expected, rtol=0, atol=0)


@triton.jit
def others(a, b, out):
    x, y = both(a, b)
    ones = tl.inline_asm_elementwise("popc.b32 $0, $1;", "=r,r", [x], tl.int32, True, 1)
    store_all(
        out,
        (
            tl.sort(x),
            tl.histogram(x & 255, SIZE),
            tl.gather(x, y & 255, 0),
            tl.umulhi(x & 0xFFFFFF, 4096),
            ones,
        ),
    )


def test_sorting_counting_and_assembly():
    x, y = numbers(torch.int32, 2, 256)
    ones = sum(x >> bit & 1 for bit in range(32))
    rows = [x.sort().values, (x & 255).bincount(minlength=256), x[y & 255], (x & 0xFFFFFF) >> 20, ones]
    expected = torch.stack([row.int() for row in rows])
    assert_close(results_of(others, expected, x, y), expected, rtol=0, atol=0)


def test_random_numbers_are_philox():
    """The first of Random123's known answers, for a zero key and counter."""

    @triton.jit
    def draw(out):
        tl.store(out + tl.arange(0, 1), tl.randint(0, tl.arange(0, 1)))

    assert results_of(draw, torch.zeros(1, dtype=torch.int32)).item() == 0x6627E8D5


def test_descriptor_from_the_host():
    from triton.tools.tensor_descriptor import TensorDescriptor

    @triton.jit
    def corner(tiles, out):
        tl.store(out + tl.arange(0, 8)[:, None] * 8 + tl.arange(0, 8), tiles.load([8, 8]))

    x, out = numbers(torch.float32, 12, 12), torch.empty(8, 8, device="cuda")
    corner[(1,)](TensorDescriptor.from_tensor(x.cuda(), [8, 8]), out)
    assert_close(out.cpu(), torch.nn.functional.pad(x[8:, 8:], (0, 4, 0, 4)))


def test_printing_and_assertions(capfd):
    @triton.jit(debug=True)
    def complain(x):
        tl.device_assert(tl.load(x) < 2, "too large")
        tl.device_print("value", tl.load(x))

    complain[(1,)](torch.ones(1, device="cuda"), num_warps=1)
    assert "value: 1.000000" in capfd.readouterr().out
    with pytest.raises(RuntimeError, match="device-side assert triggered"):
        complain[(1,)](torch.full((1,), 3.0, device="cuda"), num_warps=1)
    assert "too large" in capfd.readouterr().err
