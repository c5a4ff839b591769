import copy

import pytest
import torch
import torch.cuda.comm
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

MODULES = {
    "conv": (
        lambda: nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.BatchNorm2d(4), nn.MaxPool2d(2)),
        (2, 4, 8, 8),
    ),
    "deconv": (
        lambda: nn.Sequential(nn.ConvTranspose1d(4, 4, 3), nn.GroupNorm(2, 4), nn.InstanceNorm1d(4)),
        (2, 4, 8),
    ),
    "transformer": (lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0), (5, 2, 8)),
    "lstm": (lambda: nn.LSTM(8, 4, 2, bidirectional=True), (5, 2, 8)),
    "gru": (lambda: nn.GRU(8, 4), (5, 2, 8)),
    "rms_norm": (lambda: nn.RMSNorm(8), (5, 8)),
    "weight_norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 3)), (5, 8)),
}


@pytest.mark.parametrize("name", MODULES)
def test_module_matches_cpu(name):
    make, shape = MODULES[name]
    module, x = make(), torch.randn(shape)

    def run(device):
        moved = copy.deepcopy(module).to(device)
        y = moved(x.to(device))
        y = y[0] if isinstance(y, tuple) else y
        y.sin().sum().backward()
        return [y] + [p.grad for p in moved.parameters()]

    assert_close(run("cuda"), run("cpu"), check_device=False, atol=1e-4, rtol=1e-4)


def test_padded_inference_and_packed_sequences():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, True], [False] * 3])
    with torch.inference_mode():
        expected = encoder(x, src_key_padding_mask=padding)[~padding]
        assert_close(encoder.cuda()(x.cuda(), src_key_padding_mask=padding.cuda())[~padding].cpu(), expected)
    packed = nn.utils.rnn.pack_padded_sequence(x.cuda(), [2, 3], batch_first=True, enforce_sorted=False)
    assert nn.utils.rnn.pad_packed_sequence(nn.LSTM(8, 4).cuda()(packed)[0])[1].tolist() == [2, 3]


@pytest.mark.parametrize(
    "backend", [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
)
def test_attention_backends(backend):
    q = torch.randn(1, 2, 4, 8).half()
    with sdpa_kernel(backend):
        actual = F.scaled_dot_product_attention(*[q.cuda()] * 3, is_causal=True)
    assert_close(actual.cpu(), F.scaled_dot_product_attention(*[q.float()] * 3, is_causal=True).half())


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"attn_mask": torch.eye(5, 7) > 0}])
def test_fused_attention_matches_cpu(options):
    inputs = [torch.randn(2, 3, length, 8) for length in (5, 7, 7)]

    def run(device):
        moved = [x.to(device).requires_grad_() for x in inputs]
        extra = {name: x.to(device) if torch.is_tensor(x) else x for name, x in options.items()}
        y = F.scaled_dot_product_attention(*moved, **extra)
        assert "ScaledDotProduct" in y.grad_fn.name()
        return y, torch.autograd.grad(y.sin().sum(), moved)

    assert_close(run("cuda"), run("cpu"), check_device=False)


@pytest.mark.parametrize("options", [{"foreach": False}, {}, {"fused": True}, {"capturable": True}], ids=str)
def test_optimizer_with_autocast_and_scaler(options):
    torch.manual_seed(0)
    model, scaler = nn.Linear(4, 3).cuda(), torch.amp.GradScaler("cuda")
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, **options)
    x, target, losses = torch.randn(8, 4, device="cuda"), torch.zeros(8, dtype=torch.long, device="cuda"), []
    for _ in range(15):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            y = model(x)
            loss = F.cross_entropy(y, target)
        assert (y.dtype, loss.dtype) == (torch.float16, torch.float32)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_dropout(reentrant):
    x = torch.ones(64, device="cuda", requires_grad=True)
    y = checkpoint(F.dropout, x, use_reentrant=reentrant)
    y.sum().backward()
    assert x.grad.equal(y) and 0 < y.count_nonzero() < 64


def test_activations_saved_in_pinned_memory():
    x = torch.ones(4, device="cuda", requires_grad=True)
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        y = x.sin().sum()
    y.backward()
    assert_close(x.grad, x.cos())


def test_data_parallel():
    model, x = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2).eval()).cuda(), torch.randn(6, 4)
    y = nn.DataParallel(model)(x)
    y.sum().backward()
    assert_close(y, model(x.cuda()))
    assert model[1].bias.grad.tolist() == [6, 6]
    assert torch.cuda.comm.reduce_add(torch.cuda.comm.broadcast(y, [0, 1])).equal(2 * y)


def test_loader_pins_its_batches():
    batches = list(DataLoader(range(4), batch_size=2, pin_memory=True, num_workers=1, timeout=60))
    assert [batch.tolist() for batch in batches if batch.is_pinned()] == [[0, 1], [2, 3]]


def test_profiler_sees_the_host():
    with torch.profiler.profile() as profile:
        torch.ones(4, device="cuda").sin()
    assert "aten::sin" in profile.key_averages().table(sort_by="cuda_time_total")


def test_export():
    model, x = nn.Linear(4, 4).cuda(), torch.randn(2, 4, device="cuda")
    assert_close(torch.export.export(model, (x,)).module()(x), model(x))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="not in this torch")
def test_script_and_trace():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Tanh()).cuda(), torch.randn(2, 4, device="cuda")
    for converted in (torch.jit.script(model), torch.jit.trace(model, x)):
        for _ in range(3):  # TorchScript optimises after a few calls.
            assert_close(converted(x), model(x))


def test_ctc_loss_is_deterministic_where_cudnn_takes_it():
    def gradient(device, length=5):
        scores = torch.arange(15.0, device=device).view(5, 1, 3).sin().requires_grad_()
        targets = torch.tensor([1, 2], dtype=torch.int32)
        lengths = torch.tensor([length]), torch.tensor([2])
        return torch.autograd.grad(nn.CTCLoss()(scores.log_softmax(2), targets, *lengths), scores)[0].cpu()

    try:
        torch._C._set_deterministic_algorithms(True)
        torch.testing.assert_close(gradient("cuda"), gradient("cpu"))
        with pytest.raises(RuntimeError, match="ctc_loss_backward_gpu does not have a deterministic"):
            gradient("cuda", length=4)
    finally:
        torch._C._set_deterministic_algorithms(False)
