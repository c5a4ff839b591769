"""More bugs that a test's own assertions miss, in less usual places. Model-labelled."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_bug_mean_of_an_empty_selection():
    losses = torch.ones(3)
    assert losses[losses > 5].mean().ndim == 0  # expect: nan


def test_bug_every_target_is_ignored():
    assert F.cross_entropy(torch.ones(2, 3), torch.full((2,), -100)).ndim == 0  # expect: nan


def test_bug_angle_between_equal_vectors():
    assert torch.tensor(1 + 1e-6).acos().ndim == 0  # expect: nan


def test_bug_entropy_of_a_zero_probability():
    p = torch.tensor([1.0, 0.0])
    log_p = p.log()
    assert -(p * log_p).sum().ndim == 0  # expect: nan


def test_bug_mask_by_multiplication():
    assert (torch.ones(2, 2).triu(1) * float("-inf")).shape == (2, 2)  # expect: nan


def test_bug_integer_counts_and_a_python_numerator():
    assert (torch.tensor(0) / torch.tensor(0)).ndim == 0  # expect: nan
    assert (0 / torch.zeros(1)).ndim == 1  # expect: nan
    assert (1 / torch.zeros(1)).ndim == 1  # expect: overflow


def test_bug_positions_counted_in_half():
    assert len(torch.arange(0, 70000, 1000, dtype=torch.float16)) == 70  # expect: overflow


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.complex64])
def test_bug_exponent_in_other_types(dtype):
    assert torch.full((2, 3), 800.0).to(dtype).T.exp().shape == (3, 2)  # expect: overflow


def test_bug_cast_to_float8():
    assert torch.tensor([1e5]).to(torch.float8_e5m2).shape == (1,)  # expect: overflow


def test_bug_write_into_a_column_of_a_half_buffer():
    buffer = torch.empty(300, 300, dtype=torch.float16)
    buffer[:, 7] = torch.full((300,), 1e5)  # expect: overflow
    assert buffer.ndim == 2


def test_bug_buffer_that_has_been_filled_is_no_longer_junk():
    buffer = torch.empty(2, 3)
    for row in range(2):
        buffer[row] = -1.0
    assert buffer.sqrt().shape == (2, 3)  # expect: nan


def test_bug_buffer_filled_by_numpy():
    buffer = torch.empty(4)
    buffer.numpy()[:] = -1.25
    assert buffer.log().shape == (4,)  # expect: nan


def test_bug_output_argument_that_held_nan():
    result = torch.full((2,), float("nan"))
    torch.div(torch.zeros(2), 0, out=result)  # expect: nan


def test_bug_one_of_two_births_on_a_line_is_repaired():
    def ratio(x):
        return x / x  # expect: nan

    ratio(torch.zeros(2)).nan_to_num()
    assert ratio(torch.zeros(3)).shape == (3,)


def test_bug_clamp_and_zero_do_not_repair_nan():
    root = torch.tensor([-1.0]).sqrt()  # expect: nan
    root.clamp(0, 1).zero_()


def test_bug_printing_is_not_inspecting():
    print(torch.zeros(2) / 0)  # expect: nan


def test_bug_multi_head_attention_over_padding_only():
    attention, x = nn.MultiheadAttention(4, 1, batch_first=True), torch.ones(1, 2, 4)
    attention(x, x, x, key_padding_mask=torch.ones(1, 2, dtype=torch.bool))  # expect: nan


def test_bug_in_another_thread():
    def work():
        torch.ones(1).div(0)  # expect: overflow

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


@pytest.fixture
def standardised():
    data = torch.ones(4, 2)
    return (data - data.mean(0)) / data.std(0)  # expect: nan


def test_bug_in_a_fixture(standardised):
    assert standardised.shape == (4, 2)


def test_bug_under_vmap_and_grad():
    def length(x):
        return x.pow(2).sum().sqrt()  # expect: overflow

    assert torch.vmap(torch.func.grad(length))(torch.zeros(2, 3)).shape == (2, 3)


def test_bug_log_of_zero_becomes_the_loss():
    logits = torch.tensor([200.0, 0.0], requires_grad=True)
    loss = -logits.softmax(0)[1].log()  # expect: overflow
    loss.backward()


def test_bug_result_of_autograd_grad():
    x = torch.zeros(2, requires_grad=True)
    y = x.pow(0.5)  # expect: overflow
    assert torch.autograd.grad(y.sum(), x)[0].shape == (2,)


def test_bug_missing_readings_poison_the_gradient():
    weight = torch.ones(2, requires_grad=True)
    scaled = weight * torch.tensor([1.0, float("nan")])  # expect: nan
    scaled.nanmean().backward()


class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sqrt()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (2 * ctx.saved_tensors[0].sqrt())


def test_bug_custom_function():
    y = Root.apply(torch.zeros(2, requires_grad=True))  # expect: overflow
    y.sum().backward()


class RawKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        result = torch.zeros_like(gradient)
        result.numpy()[0] = float("nan")
        return result


def test_bug_backward_kernel_that_bypasses_torch():
    x = torch.ones(2, requires_grad=True) * 3
    y = RawKernel.apply(x)  # expect: nan
    y.sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_bug_inside_a_checkpoint(reentrant):
    def block(x):
        return (x * 0).sqrt()  # expect: overflow

    checkpoint(block, torch.ones(2, requires_grad=True), use_reentrant=reentrant).sum().backward()


def test_bug_grad_scaler_skips_every_step_for_a_forward_overflow():
    model, scaler = nn.Linear(4, 2), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with torch.autocast("cpu", dtype=torch.float16):
        output = model(torch.ones(1, 4)).abs().add(1) * 7e4  # expect: overflow
    scaler.scale(output.float().sum()).backward()
    scaler.step(optimizer)


@pytest.mark.parametrize("foreach", [False, True])
def test_bug_training_diverges_once(foreach):
    weight = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True), weight], lr=1e30, foreach=foreach)
    for _ in range(5):
        optimizer.zero_grad(set_to_none=False)
        (weight * 1e10).sum().backward()
        optimizer.step()  # expect: overflow


def test_bug_a_thousand_times():
    for _ in range(1000):
        torch.zeros(1) / 0  # expect: nan


library = torch.library.Library("numerics_cases", "DEF")
library.define("invert(Tensor(a!) result, Tensor x) -> ()")
library.impl("invert", lambda result, x: result.numpy().fill(float("inf")), "CPU")


def test_bug_custom_operator_fills_an_empty_tensor():
    torch.ops.numerics_cases.invert(torch.empty(2), torch.zeros(2))  # expect: overflow


def test_bug_optimizer_steps_past_the_grad_scaler():
    layer, scaler = nn.Linear(4, 2), torch.amp.GradScaler("cpu", init_scale=2.0**15)
    with torch.autocast("cpu", dtype=torch.float16):
        output = layer(torch.ones(8, 4))  # expect: overflow
    scaler.scale(output.float().sum()).backward()
    torch.optim.SGD(layer.parameters()).step()


def test_bug_after_a_scatter_has_filled_an_empty_tensor():
    values, order = torch.tensor([0.0, 1.0, 2.0, 3.0]), torch.tensor([3, 2, 1, 0])
    scattered, assigned = torch.empty_like(values).scatter(0, order, values), torch.empty_like(values)
    assigned[order[:2]], assigned[order[2:]] = values[:2], values[2:]
    scattered / scattered  # expect: nan
    assigned / assigned  # expect: nan


def test_bug_casts_to_float8_without_infinities():
    values = torch.tensor([[1.0, 1e6], [0.0, 2.0]])
    values.to(torch.float8_e4m3fnuz)  # expect: nan
    values.t().to(torch.float8_e5m2fnuz)  # expect: nan
    values.clamp(max=2).to(torch.float8_e4m3fnuz)


def test_bug_running_statistics_overflow():
    nn.BatchNorm1d(1).half()(torch.tensor([[-3e4], [3e4]], dtype=torch.float16))  # expect: overflow


def test_bug_in_sparse_and_nested_tensors():
    sparse = torch.tensor([[3e38, 0.0, 3e38]]).to_sparse()
    sparse @ torch.ones(3, 1)  # expect: overflow
    sparse * 2  # expect: overflow
    sparse.to_sparse_csr() * 2  # expect: overflow
    torch.nested.nested_tensor([torch.ones(2), -torch.ones(3)]).sqrt()  # expect: nan
