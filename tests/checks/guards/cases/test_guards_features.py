"""Sound programs that use the rarer parts of torch.compile and torch.export. Model-labelled."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim, export
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor


def run(fn, *inputs, backend="eager", **options):
    assert_close(torch.compile(fn, backend=backend, dynamic=True, **options)(*inputs), fn(*inputs))


def module_of(fn):
    class Module(nn.Module):
        def forward(self, x, y):
            return fn(x, y)

    return Module()


def test_ok_views_as_inputs():
    def fn(x, y, z):
        return x.reshape(-1).sum() + y.contiguous().view(-1).sum() + z.flatten(1).sum()

    image = torch.randn(2, 3, 5, 7).to(memory_format=torch.channels_last)
    run(fn, torch.randn(9, 8)[2:7, ::2], torch.randn(4, 6).t(), image, backend="aot_eager")


def test_ok_expanded_and_aliased_inputs():
    def fn(x, y, z):
        return x + y + z

    base = torch.randn(6, 5, requires_grad=True) * 1
    run(fn, base[1:4], base[2:5], torch.randn(5).expand(3, 5), backend="aot_eager")


def test_ok_integer_and_float_arguments():
    def fn(x, shift, scale):
        if shift % 3 == 1 and shift < x.size(0):
            x = x.roll(shift)
        if scale > 0.5:
            x = x * scale
        return x

    run(fn, torch.randn(9), -5, 0.75)
    run(fn, torch.randn(9), 2**40, 0.25, backend="aot_eager")


def test_ok_float_argument_that_is_specialised():
    def fn(x, p):
        return F.leaky_relu(x, p) + F.interpolate(x, scale_factor=p * 4).sum()

    run(fn, torch.randn(2, 3, 9), 0.5, backend="aot_eager")


def test_ok_sizes_unified_by_an_operator():
    def fn(x, y):
        return torch.cat([x, x]) @ y + x.size(1)

    x, y = torch.randn(3, 6), torch.randn(6, 5)
    torch._dynamo.mark_dynamic(x, 1, min=4, max=64)
    torch._dynamo.mark_dynamic(y, 0)
    assert_close(torch.compile(fn, backend="eager")(x, y), fn(x, y))


def test_ok_slicing_and_windows():
    def fn(x):
        n = x.size(0)
        parts = [x[3:-2], x[::3], x[n // 2 :], x[: min(n, 10)], x.unfold(0, 4, 2).flatten()]
        return torch.cat([*parts, x.repeat(2), torch.arange(0, n, 3), F.pad(x, (n % 4, 0))])

    run(fn, torch.randn(17), backend="aot_eager")


def test_ok_resizing_and_pooling():
    def fn(x):
        y = F.interpolate(x, scale_factor=2.0)
        y = F.avg_pool2d(y, 3, 2, ceil_mode=True)
        return F.pixel_shuffle(F.conv_transpose2d(y, torch.ones(4, 4, 3, 3), stride=2), 2)

    run(fn, torch.randn(2, 4, 9, 11))


def test_ok_same_padding():
    def fn(x):
        n = x.size(-1)
        padding = max((math.ceil(n / 2) - 1) * 2 + 3 - n, 0)
        return F.conv1d(F.pad(x, (padding // 2, padding - padding // 2)), torch.ones(2, 3, 3), stride=2)

    run(fn, torch.randn(2, 3, 15))


def test_ok_square_grid_of_tokens():
    def fn(x):
        side = int(math.sqrt(x.size(0)))
        return x[: side * side].view(side, side).sum(0)

    run(fn, torch.randn(49))


def test_ok_powers_and_logarithms():
    def fn(x):
        n = x.size(0)
        if 2 ** math.ceil(math.log2(n)) > n and n**2 > 50 and (n << 2) > 40:
            return x + 1
        return x

    run(fn, torch.randn(13))


def test_ok_control_flow_operator():
    def fn(x):
        return torch.cond(x.size(0) > 4, lambda x: x.view(-1).sum(), lambda x: x[1:].sum(), (x,))

    run(fn, torch.randn(6, 3), fullgraph=True)


def test_ok_control_flow_operator_in_export():
    def fn(x, y):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,)) + y

    shapes = ({0: Dim.DYNAMIC}, None)
    export(module_of(fn), (torch.randn(6, 3), torch.randn(3)), dynamic_shapes=shapes)


def test_ok_data_dependent_shapes():
    def fn(x, counts):
        positive = x[x > 0]
        a, b = counts.tolist()
        first, second = x.split([a, b])
        return positive.sum() + x.nonzero().size(0) + first.sum() - second.sum()

    with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
        run(fn, torch.randn(9), torch.tensor([4, 5]), backend="aot_eager", fullgraph=True)


def test_ok_unbacked_input():
    def fn(x):
        return x.transpose(0, 1).reshape(-1).cumsum(0)

    x = torch.randn(3, 5)
    torch._dynamo.decorators.mark_unbacked(x, 1)
    assert_close(torch.compile(fn, backend="eager", fullgraph=True)(x), fn(x))


def test_ok_tensor_subclass():
    def fn(x):
        return x.view(-1) * 2 if x.size(0) > 3 else x

    x = TwoTensor(torch.randn(5, 6), torch.randn(5, 6))
    assert_close(torch.compile(fn, backend="aot_eager", dynamic=True)(x).a, fn(x).a)


def test_ok_vmap_and_checkpoint():
    def fn(x):
        y = torch.vmap(lambda row: row.outer(row).flatten())(x)
        return torch.utils.checkpoint.checkpoint(lambda y: y.tanh()[:, 1:], y, use_reentrant=False)

    run(fn, torch.randn(4, 3, requires_grad=True), backend="aot_eager")


def test_ok_export_with_derived_dims():
    def fn(x, y):
        return x.view(-1, 2).sum(1) + y[1:]

    half = Dim("half", min=2, max=100)
    inputs, shapes = (torch.randn(12), torch.randn(7)), ({0: 2 * half}, {0: half + 1})
    export(module_of(fn), inputs, dynamic_shapes=shapes)
    export(module_of(fn), inputs, dynamic_shapes=shapes, strict=True)


def test_ok_export_with_automatic_dims():
    def fn(x, y):
        return (x + y).view(-1, 4).t()[:, :-1]

    shapes = ({0: Dim.AUTO, 1: Dim.AUTO}, {0: Dim.AUTO})
    inputs = (torch.randn(6, 8), torch.randn(8))
    export(module_of(fn), inputs, dynamic_shapes=shapes)
    # Decomposing `fn` would take a decision that torch drops, and so not be checked.
    export(module_of(lambda x, y: x + y), inputs, dynamic_shapes=shapes).run_decompositions()
    export(module_of(fn), inputs, dynamic_shapes=shapes, strict=True)
    export(module_of(fn), inputs, dynamic_shapes=shapes, prefer_deferred_runtime_asserts_over_guards=True)


def test_ok_export_with_integer_input_and_data():
    def fn(x, y):
        kept = x[x > 0]
        return kept.sum() + y if y > 3 else kept.sum()

    export(module_of(fn), (torch.randn(6), 5), dynamic_shapes=({0: Dim.DYNAMIC}, Dim.DYNAMIC))


def test_ok_export_of_transposed_input():
    def fn(x, y):
        return x.reshape(-1).sum() + y.sum()

    shapes = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC}, {0: Dim.DYNAMIC})
    export(module_of(fn), (torch.randn(6, 5).t(), torch.randn(20)[3::2]), dynamic_shapes=shapes)


def test_ok_size_oblivious_tracing():
    def fn(x, y):
        return (x * 2).squeeze(1).reshape(-1) + y.sum()

    with torch.fx.experimental._config.patch(backed_size_oblivious=True):
        run(fn, torch.randn(4, 3), torch.randn(1))
        shapes = ({0: Dim.DYNAMIC}, None)
        export(module_of(fn), (torch.randn(1, 3), torch.randn(2)), dynamic_shapes=shapes)


def test_ok_nested_tensor():
    """Only its inner tensors have guards."""
    x = torch.nested.nested_tensor([torch.randn(3, 4), torch.randn(5, 4)], layout=torch.jagged)
    torch.compile(lambda x: (x * 2).sin(), backend="eager", dynamic=True)(x)
