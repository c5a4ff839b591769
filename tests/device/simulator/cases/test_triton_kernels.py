import pytest
import torch
from torch.testing import assert_close

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402
from triton.language.extra.libdevice import tanh  # noqa: E402


@triton.jit
def scale(source, target, factor, size, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + offsets, tl.load(source + offsets, offsets < size) * factor, offsets < size)


def scaled(x, factor=2.0):
    result = torch.empty_like(x)
    scale[(triton.cdiv(x.numel(), 16),)](x, result, factor, x.numel(), BLOCK=16, num_warps=2)
    return result


@triton.jit
def softmax_of(row):
    weights = tl.exp(row - row.max())
    return weights / tl.sum(weights, axis=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.half, torch.bfloat16, torch.int64])
def test_masked_kernel(dtype):
    x = torch.arange(40, device="cuda").to(dtype)
    assert_close(scaled(x[3:], 3), x[3:] * 3)


def test_helpers_methods_closures_and_libdevice():
    @triton.jit
    def squash(x):
        return tanh(x)

    @triton.jit
    def kernel(rows, count, WIDTH: tl.constexpr):
        for index in range(count):
            pointers = rows + index * WIDTH + tl.arange(0, WIDTH)
            tl.store(pointers, squash(softmax_of(tl.load(pointers))))

    x = torch.randn(3, 8, device="cuda")
    expected = x.softmax(1).tanh()
    kernel[(1,)](x, 3, 8)
    assert_close(x, expected)


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
def test_products_and_sums_in_half_precision(dtype):
    @triton.jit
    def kernel(source, squares, sums):
        offsets = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)
        x = tl.load(source + offsets)
        tl.store(squares + offsets, tl.dot(x, x))
        tl.store(sums + tl.arange(0, 16), tl.sum(tl.where(x > 0, x * x, 0.0), 1))

    x = torch.randn(16, 16, device="cuda", dtype=dtype)
    squares, sums = torch.empty_like(x), torch.empty_like(x[0])
    kernel[(1,)](x, squares, sums)
    assert_close((squares, sums), (x @ x, x.relu().square().sum(1)), atol=0.05, rtol=0.02)


def test_autotuned_kernel_with_heuristics():
    @triton.autotune([triton.Config({"BLOCK": size}) for size in (16, 32)], ["size"], reset_to_zero=["total"])
    @triton.heuristics({"EVEN": lambda arguments: arguments["size"] % 2 == 0})
    @triton.jit
    def count(total, size, BLOCK: tl.constexpr, EVEN: tl.constexpr):
        tl.atomic_add(total, BLOCK * EVEN)

    total = torch.zeros((), dtype=torch.int32, device="cuda")
    count[lambda meta: (triton.cdiv(64, meta["BLOCK"]),)](total, 64)
    assert total.item() == 64


def test_bad_pointers_raise():
    with pytest.raises(ValueError, match="cpu tensor"):
        scaled(torch.ones(4))

    @triton.jit
    def stray(target):
        tl.store(target + (1 << 40), 1.0)

    with pytest.raises(Exception, match="illegal memory access"):
        stray[(1,)](torch.ones(1, device="cuda"))


def test_kernel_in_a_cuda_graph():
    x, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = scaled(x + 1)
    x.fill_(4)
    graph.replay()
    assert result.tolist() == [10] * 8


def test_kernel_in_a_compiled_function():
    x = torch.arange(8.0, device="cuda")
    assert_close(scaled(x), x * 2)
    assert_close(torch.compile(lambda t: scaled(t.sin()) + 1, fullgraph=True)(x), x.sin() * 2 + 1)


def test_benchmarking():
    x = torch.ones(8, device="cuda")
    assert triton.testing.do_bench(lambda: scaled(x), warmup=1, rep=1) > 0
    assert triton.runtime.driver.active.get_current_target().backend == "cuda"
