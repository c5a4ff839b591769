"""More correct programs: masks, repairs, inspections and uninitialised memory. Model-labelled."""

import copy
import io
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import distributions, nn
from torch.utils.checkpoint import checkpoint

INF, NAN = float("inf"), float("nan")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=[3e38, -3e38, NAN, INF])
def junk(request):
    """What `empty` happens to hold, left in the blocks that it is about to be given."""

    def empty(*shape):
        for _ in range(50):
            used = [torch.full(shape, request.param) for _ in range(8)]
            del used
        return torch.empty(*shape)

    return empty


@pytest.mark.parametrize(
    "make",
    [
        lambda hidden: (hidden * -1e9).half(),
        lambda hidden: hidden.half() * -1e9,
        lambda hidden: (hidden * torch.finfo(torch.float32).min).bfloat16(),
        lambda hidden: (hidden * torch.finfo(torch.float16).min).half() - 100,
        lambda hidden: hidden * torch.finfo(torch.float32).min / 0.5,
        lambda hidden: torch.zeros(4, 4).half().add_(hidden * -1e9),
        lambda hidden: torch.zeros(4, 4).half().copy_(hidden * -1e9),
        lambda hidden: torch.zeros(4, 4).half().sub_(hidden * 1e9),
        lambda hidden: torch.full((4, 4), -INF).triu(1),
        lambda hidden: torch.where(hidden.bool(), -INF, 0.0),
        lambda hidden: torch.log1p(-hidden),
        lambda hidden: nn.Transformer.generate_square_subsequent_mask(4),
    ],
)
def test_ok_ways_to_make_a_mask(make):
    mask = make(torch.ones(4, 4).triu(1))
    scores = torch.randn(4, 4, requires_grad=True)
    (scores + mask).softmax(-1)[:, 0].sum().backward()
    assert scores.grad[0].abs().max() == 0


def test_ok_autocast_turns_a_mask_into_minus_infinity():
    query = torch.randn(1, 3, 4)
    mask = torch.ones(1, 3, 3).triu(1) * torch.finfo(torch.float32).min
    with torch.autocast("cpu", dtype=torch.float16):
        weights = torch.baddbmm(mask, query, query.mT).softmax(-1)
        F.scaled_dot_product_attention(query, query, query, attn_mask=mask)
    assert weights[0, 0, 0] == 1


def test_ok_top_k_sampling():
    logits = torch.randn(2, 10)
    logits[logits < logits.topk(3).values[:, -1:]] = -INF
    choice = distributions.Categorical(logits=logits / 0.7)
    assert choice.entropy().min() > 0
    assert choice.log_prob(choice.sample()).min() > -10


def test_ok_running_minimum_starts_at_infinity():
    best = torch.full((3,), INF)
    for _ in range(3):
        best = torch.minimum(best, torch.rand(3))
    assert best.max() < 1


def test_ok_dynamic_programming_in_log_space():
    transitions = torch.tensor([[0.5, 0.5], [0.0, 1.0]]).log()
    state = torch.tensor([1.0, 0.0]).log()
    for _ in range(3):
        state = torch.logsumexp(state[:, None] + transitions, dim=0)
    assert state.exp().sum() == pytest.approx(1)


@pytest.mark.parametrize(
    "repair",
    [
        lambda ratio, ok: torch.where(ok, ratio, 0.0),
        lambda ratio, ok: ratio.masked_fill(~ok, 0),
        lambda ratio, ok: ratio.masked_fill_(~ok, 0),
        lambda ratio, ok: (ratio * 2).masked_fill(~ok, -INF).exp(),
        lambda ratio, ok: ratio[ok],
        lambda ratio, ok: ratio.masked_select(ok),
        lambda ratio, ok: ratio.nan_to_num(),
        lambda ratio, ok: ratio.nan_to_num_(),
        lambda ratio, ok: ratio.nanmean(),
        lambda ratio, ok: ratio.__setitem__(~ok, 0) or ratio,
        lambda ratio, ok: ratio.__setitem__(1, 0) or ratio,
        lambda ratio, ok: ratio.__setitem__(slice(1, 2), torch.ones(1)) or ratio,
        lambda ratio, ok: ratio.__setitem__(ratio != ratio, 0) or ratio,
    ],
)
def test_ok_ways_to_repair_zero_over_zero(repair):
    counts = torch.tensor([2.0, 0.0, 4.0])
    assert repair(counts / counts, counts > 0).sum() < 100


def test_ok_graph_normalisation_clears_isolated_nodes():
    scale = torch.tensor([4.0, 0.0]).pow(-0.5)
    scale.masked_fill_(scale == INF, 0)
    assert scale.tolist() == [0.5, 0]


def test_ok_inverse_distances_clear_the_diagonal():
    points = torch.randn(4, 2)
    inverse = 1 / torch.cdist(points, points)
    assert inverse.fill_diagonal_(0).sum() < 1e3


def test_ok_clamp_catches_half_overflow():
    hidden = torch.full((2,), 6e4, dtype=torch.float16)
    assert (hidden + hidden).clamp(max=6e4).max() == 6e4
    assert torch.min(hidden * 2, hidden).max() == 6e4


def test_ok_repairs_in_two_steps():
    ratio = torch.tensor([0.0, 1.0, 1.0]) / torch.tensor([0.0, 0.0, 2.0])
    ratio[0] = 0
    ratio[1] = 0
    assert ratio.sum() == 0.5


def test_ok_python_asks_whether_the_loss_is_finite():
    loss = torch.tensor(100.0).exp()
    assert not math.isfinite(loss.item())


def test_ok_numpy_asks_for_nan():
    assert np.isnan((torch.zeros(2) / 0).numpy()).all()


def test_ok_infinity_is_the_expected_answer():
    same = torch.ones(4)
    psnr = 10 * torch.log10(1 / (same - same).pow(2).mean())
    assert psnr == INF
    torch.testing.assert_close(same / 0, torch.full((4,), INF))
    torch.testing.assert_close((same - 1) / 0, torch.full((4,), NAN), equal_nan=True)


def test_ok_infinity_is_compared_in_python():
    assert (torch.ones(()) / 0).item() == float("inf")
    assert (torch.ones(1) / 0).tolist() == [math.inf]


def test_ok_the_error_is_the_expected_answer():
    with pytest.raises(ValueError, match="loc"):
        distributions.Normal(torch.zeros(1) / 0, 1.0)


def test_ok_nan_from_arrays_and_files():
    stored = io.BytesIO()
    torch.save(torch.from_numpy(np.array([1.0, np.nan, np.inf])), stored)
    stored.seek(0)
    assert (copy.deepcopy(torch.load(stored)) * 2)[0] == 2


def test_ok_loss_that_is_nan_by_design_has_nan_gradients():
    weight = torch.ones(2, requires_grad=True)
    (weight * torch.tensor([1.0, INF])).sum().backward()
    torch.optim.Adam([weight]).step()
    assert weight[0] < 1


def test_ok_shape_test_on_an_empty_input(junk):
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Softmax(-1))
    output = model(junk(4, 64))
    output.sum().backward()
    assert output.shape == (4, 64)


def test_ok_half_filled_cache_is_cast(junk):
    cache = junk(8, 32)
    cache[:2] = 1
    assert (cache.half() * 2)[:2].sum() == 128


def test_ok_empty_is_only_a_shape_or_an_output(junk):
    batch = torch.ones(1, 16, 16)
    assert torch.baddbmm(junk(1, 16, 16), batch, batch, beta=0).max() == 16
    assert torch.add(batch, 1, out=junk(1, 16, 16)).max() == 2


def test_ok_modules_made_without_initialisation():
    layer = nn.utils.skip_init(nn.Linear, 64, 64).half()
    layer.load_state_dict(nn.Linear(64, 64).state_dict())
    assert layer(torch.ones(64).half()).abs().max() < 10


def test_ok_norms_and_distances_at_zero():
    """Their derivatives divide by zero, and then mask the result themselves."""
    points = torch.zeros(3, 2, requires_grad=True)
    loss = points.norm(dim=1).sum() + torch.cdist(points, points).sum() + F.normalize(points).sum() * 1e-12
    (loss + points.std() + points.pow(0.0).sum() + points.prod()).backward()
    assert points.grad.abs().max() < 10


def test_ok_gradient_penalty_through_a_norm():
    inputs = torch.zeros(2, 2, requires_grad=True)
    (slope,) = torch.autograd.grad(inputs.norm(dim=1).sum(), inputs, create_graph=True)
    assert slope.abs().max() == 0


def test_ok_double_where():
    x = torch.tensor([-2.0, 4.0], requires_grad=True)
    torch.where(x > 0, torch.where(x > 0, x, 1.0).sqrt(), x).sum().backward()
    assert x.grad.tolist() == [1, 0.25]


def test_ok_a_hook_or_the_loop_clears_nan_gradients():
    hooked, plain = torch.zeros(2, requires_grad=True), torch.zeros(2, requires_grad=True)
    hooked.register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0))
    hooked.sqrt().sum().backward()
    plain.sqrt().sum().backward()
    plain.grad.nan_to_num_(0, 0, 0)
    assert hooked.grad.sum() == plain.grad.sum() == 0


def test_ok_own_loss_scaler_looks_at_the_gradients():
    layer = nn.Linear(4, 2).half()
    (layer(torch.ones(8, 4).half()).float().sum() * 2**16).backward()
    assert not all(parameter.grad.isfinite().all() for parameter in layer.parameters())


@pytest.mark.parametrize("fused", [False, True])
def test_ok_grad_scaler_with_accumulation_and_clipping(fused):
    model = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 2))
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
    for _ in range(10):
        optimizer.zero_grad()
        for _ in range(2):
            with torch.autocast("cpu", dtype=torch.float16):
                loss = model(torch.randn(8, 4)).pow(2).mean()
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2.0**22


@pytest.mark.parametrize("reentrant", [False, True])
def test_ok_checkpoint_repeats_a_repaired_forward(reentrant):
    def block(x):
        counts = torch.tensor([0.0, 2.0])
        return (x + torch.tensor([0.0, -INF])).softmax(-1) * torch.where(counts > 0, counts / counts, 0)

    x = torch.ones(2, requires_grad=True)
    checkpoint(block, x, use_reentrant=reentrant).sum().backward()
    assert x.grad.abs().max() < 1


def test_ok_transformer_with_padding():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    padding = torch.arange(4) >= torch.tensor([[4], [2]])
    layer(torch.randn(2, 4, 8), src_key_padding_mask=padding).sum().backward()
    assert layer.linear1.weight.grad.shape == (16, 8)


def test_ok_losses_and_samplers_that_touch_their_poles():
    scores = torch.randn(5, 1, 3, requires_grad=True)
    too_long = torch.tensor([[1, 1, 1, 1]])
    F.ctc_loss(scores.log_softmax(-1), too_long, [5], [4], zero_infinity=True).backward()
    assert F.binary_cross_entropy(torch.tensor([0.0, 1.0]), torch.tensor([1.0, 1.0])) == 50
    sure, unsure = (distributions.Categorical(torch.tensor(p)) for p in ([1.0, 0.0], [0.5, 0.5]))
    assert distributions.kl_divergence(sure, unsure) > 0
    assert distributions.Uniform(0.0, 1.0, validate_args=False).log_prob(torch.tensor(2.0)).exp() == 0


def test_ok_moments_that_do_not_exist():
    assert distributions.Pareto(1.0, 1.0).mean > 1e38


def test_ok_printing_extreme_values():
    assert "e+38" in repr(torch.tensor([3e38, 1e-38, NAN]))


def test_ok_scaled_gradients_that_are_never_used():
    layer, scaler = nn.Linear(4, 2), torch.amp.GradScaler("cpu")
    with torch.autocast("cpu", dtype=torch.float16):
        loss = layer(torch.ones(8, 4)).float().sum()
    scaler.scale(loss).backward()
    assert layer.weight.grad is not None


def test_ok_sparse_gradients_and_running_statistics():
    model = nn.Sequential(nn.Embedding(8, 4, sparse=True), nn.BatchNorm1d(4))
    model(torch.tensor([1, 2, 5])).square().sum().backward()
    torch.optim.SparseAdam(model[0].parameters()).step()
    assert (torch.tensor([NAN, 0.0]).to_sparse() * 2).to_dense()[1] == 0
