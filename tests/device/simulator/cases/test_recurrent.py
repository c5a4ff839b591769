"""What cuDNN's RNNs refuse, each beside the same call without cuDNN."""

import pytest
import torch
from torch import nn
from torch.jit._script import script  # torch 2.16 no longer has these names in torch.jit.
from torch.jit._trace import trace
from torch.nn.utils.rnn import pack_sequence


def sequence():
    return torch.ones(3, 2, 4, device="cuda", requires_grad=True)


def in_evaluation(layer):
    layer.eval()(sequence())[0].sum().backward()


def packed_in_evaluation(layer):
    layer.eval()(pack_sequence(list(sequence())))[0].data.sum().backward()


def with_a_gradient_penalty(layer):
    inputs = sequence()
    (gradient,) = torch.autograd.grad(layer(inputs)[0].sum(), inputs, create_graph=True)
    gradient.square().sum().backward()


def with_batched_gradients(layer):
    inputs = sequence()
    output = layer(inputs)[0]
    torch.vmap(lambda one: torch.autograd.grad(output, inputs, one))(output.new_ones(2, *output.shape))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
@pytest.mark.parametrize(
    ("use", "message"),
    [
        (in_evaluation, "can only be called in training mode"),
        (packed_in_evaluation, "can only be called in training mode"),
        (with_a_gradient_penalty, "Double backwards is not supported for CuDNN RNNs"),
        (with_batched_gradients, "Batching rule not implemented for aten::_cudnn_rnn_backward"),
    ],
)
def test_refused_only_with_cudnn(kind, use, message):
    layer = kind(4, 5).cuda()
    with torch.backends.cudnn.flags(enabled=False):
        use(layer)
    with pytest.raises(RuntimeError, match=message):
        use(layer)


def test_what_does_not_go_through_the_layer_is_allowed():
    layer, inputs = nn.LSTM(4, 5).cuda(), sequence()
    head = torch.ones(5, device="cuda", requires_grad=True)
    output = layer(inputs)[0]
    torch.autograd.grad(output.sum(), inputs, create_graph=True)
    (of_head,) = torch.autograd.grad((output @ head).square().sum(), head, create_graph=True)
    of_head.sum().backward()
    torch.autograd.grad((layer.eval()(inputs)[0] @ head).sum(), head)
    assert layer.weight_hh_l0.grad.any()


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.GRU(4, 5)

    def forward(self, inputs):
        return self.layer(inputs)[0]


def test_compilers_take_the_layer():
    layer, inputs = Encoder().cuda(), sequence()
    exported = [torch.export.export(layer, (inputs,), strict=strict).module() for strict in (False, True)]
    for made in (script(layer), trace(layer, inputs), torch.compile(layer), *exported):
        torch.testing.assert_close(made(inputs), layer(inputs))
