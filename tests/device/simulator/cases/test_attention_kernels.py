"""Direct calls of the fused attention kernels give what plain attention on the CPU gives."""

import itertools

import pytest
import torch
import torch.nn.functional as F

aten = torch.ops.aten
QUERIES, KEYS = [0, 3, 4, 9], [0, 5, 7, 12]


def agree(kernel, plain, *shapes, dtype=torch.float16):
    """Both take tensors of these shapes. The results and every gradient must be close."""
    torch.manual_seed(0)
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]

    def run(function, *place):
        leaves = [tensor.to(*place, copy=True).requires_grad_() for tensor in inputs]
        output = function(*leaves)
        gradients = torch.autograd.grad(output.sin().sum(), leaves)
        return [tensor.to("cpu", torch.float32) for tensor in (output, *gradients)]

    torch.testing.assert_close(run(kernel, "cuda"), run(plain, torch.float32), atol=1e-2, rtol=1e-2)


def attend(query, key, value, left=99, right=99, from_bottom=True, bias=0, scale=None):
    seen = torch.ones(query.size(-3), key.size(-3), dtype=torch.bool)
    diagonal = (key.size(-3) - query.size(-3)) * from_bottom
    mask = torch.where(seen.tril(diagonal + right).triu(diagonal - left), 0, -torch.inf) + bias
    tensors = (tensor.transpose(-3, -2) for tensor in (query, key, value))
    return F.scaled_dot_product_attention(*tensors, mask, scale=scale, enable_gqa=True).transpose(-3, -2)


def attend_to_each(query, key, value, **options):
    spans = zip(itertools.pairwise(QUERIES), itertools.pairwise(KEYS), strict=True)
    return torch.cat([attend(query[a:b], key[c:d], value[c:d], **options) for (a, b), (c, d) in spans])


def bounds():
    return *(torch.tensor(ends, dtype=torch.int32, device="cuda") for ends in (QUERIES, KEYS)), 5, 5


def test_flash_with_a_window_and_grouped_queries():
    options = {"scale": 0.5, "window_size_left": 2, "window_size_right": 1}
    agree(
        lambda *x: aten._flash_attention_forward(*x, None, None, 3, 6, 0.0, False, False, **options)[0],
        lambda *x: attend(*x, left=2, right=1, scale=0.5),
        *[(2, 3, 4, 8), (2, 6, 2, 8), (2, 6, 2, 8)],
    )


def test_flash_with_heads_first():
    agree(
        lambda *x: aten._scaled_dot_product_flash_attention(*x, is_causal=True)[0],
        lambda *x: F.scaled_dot_product_attention(*x, is_causal=True),
        *[(2, 3, 5, 8)] * 3,
    )


def test_flash_on_packed_sequences_makes_no_host_wait():
    def kernel(*tensors):
        given = bounds()
        torch.cuda.set_sync_debug_mode("error")
        try:
            return aten._flash_attention_forward(*tensors, *given, 0.0, True, False)[0]
        finally:
            torch.cuda.set_sync_debug_mode("default")

    agree(kernel, lambda *x: attend_to_each(*x, right=0), (9, 2, 8), (12, 2, 8), (12, 2, 8))


def test_varlen_attn():
    varlen = pytest.importorskip("torch.nn.attention.varlen")
    agree(lambda *x: varlen.varlen_attn(*x, *bounds()), attend_to_each, (9, 2, 8), (12, 2, 8), (12, 2, 8))


@pytest.mark.parametrize("mask_type", [1, 2])
def test_efficient_with_a_bias(mask_type):
    agree(
        lambda *x: aten._efficient_attention_forward(*x, None, None, None, None, 0.0, mask_type, True)[0],
        lambda *x: attend(*x[:3], right=0, from_bottom=mask_type == 2, bias=x[3]),
        *[(2, 3, 2, 8), (2, 8, 2, 8), (2, 8, 2, 16), (2, 2, 3, 8)],
        dtype=torch.float32,
    )


def test_efficient_on_packed_sequences():
    agree(
        lambda *x: aten._efficient_attention_forward(*x, None, *bounds(), 0.0, 0, True)[0],
        lambda *x: attend_to_each(*(tensor[0] for tensor in x))[None],
        *[(1, 9, 2, 8), (1, 12, 2, 8), (1, 12, 2, 8)],
    )


def test_types_that_the_kernels_lack():
    tensors = [torch.ones(1, 2, 2, 8, device="cuda", dtype=torch.float64)] * 3
    with pytest.raises(RuntimeError, match="only support fp16 and bf16"):
        aten._scaled_dot_product_flash_attention(*tensors)
    with pytest.raises(RuntimeError, match="no kernel found"):
        aten._efficient_attention_forward(*tensors, None, None, None, None, None, 0.0, 0)
