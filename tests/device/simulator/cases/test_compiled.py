import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close


@pytest.mark.parametrize("options", [{}, {"mode": "reduce-overhead"}, {"backend": "cudagraphs"}], ids=str)
def test_compiled_training_step(options):
    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.GELU()).cuda()
    twin, x = copy.deepcopy(model), torch.randn(3, 4, device="cuda")
    for m in (torch.compile(model, fullgraph=True, **options), twin):
        m(x).sum().backward()
    assert_close(model[0].weight.grad, twin[0].weight.grad)


def test_device_queries_do_not_break_the_graph():
    @torch.compile(fullgraph=True, dynamic=True)
    def scale(x):
        with torch.autocast("cuda"), torch.cuda.device(1):
            ones = torch.ones(x.shape, device=torch.cuda.current_device())
        return x * torch.cuda.get_device_properties(0).major + ones.to(x.device)

    assert scale(torch.ones(2, device="cuda")).tolist() == [9, 9]


@torch.library.custom_op("cases::current_stream", mutates_args=())
def current_stream(x: torch.Tensor) -> torch.Tensor:
    return torch.full((), torch.cuda.current_stream().cuda_stream, device=x.device)


current_stream.register_fake(lambda x: x.new_empty((), dtype=torch.long))


def test_streams_inside_a_compiled_function_stay_apart():
    side = torch.cuda.Stream()

    @torch.compile
    def streams_used(x):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            inside = current_stream(x)
        torch.cuda.current_stream().wait_stream(side)
        return inside, current_stream(x)

    assert [x.item() for x in streams_used(torch.ones(1, device="cuda"))] == [side.cuda_stream, 0]


def test_flex_attention():
    from torch.nn.attention.flex_attention import flex_attention

    q = torch.randn(1, 1, 4, 16, device="cuda")
    assert_close(torch.compile(flex_attention)(q, q, q), nn.functional.scaled_dot_product_attention(q, q, q))


def test_graphs_on_the_cpu_still_go_to_inductor():
    from torch._inductor.utils import run_and_get_code

    model, x = nn.Linear(3, 4), torch.ones(2, 3)
    result, (code,) = run_and_get_code(torch.compile(model), x)
    assert_close(result, model(x))
    assert "extern_kernels.addmm" in code
