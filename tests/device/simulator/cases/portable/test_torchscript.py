import io

import pytest
import torch
from torch import Tensor, nn
from torch.jit._script import script  # torch 2.16 no longer has these names in torch.jit.
from torch.jit._serialization import load, save
from torch.jit._trace import trace
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def test_scripted_indexing():
    @script
    def pick(table: Tensor, rows: Tensor):
        table[rows, rows] = -table[rows, rows]
        return table[rows], table[:, rows], table[table > 2]

    picked = pick(torch.arange(4.0, device="cuda").view(2, 2), torch.tensor([1], device="cuda"))
    assert [tensor.tolist() for tensor in picked] == [[[2, -3]], [[1], [-3]], []]


LAYERS = {
    "convolution": (lambda: nn.Conv2d(1, 2, 3), (1, 1, 5, 5)),
    "transposed": (lambda: nn.ConvTranspose1d(1, 2, 3, padding=1), (1, 1, 5)),
    "lstm": (lambda: nn.LSTM(3, 2), (2, 1, 3)),
    "gru_cell": (lambda: nn.GRUCell(3, 2), (2, 3)),
    "rms_norm": (lambda: nn.RMSNorm(3), (2, 3)),
    "attention": (lambda: nn.TransformerEncoderLayer(8, 1, 8, 0.0), (3, 1, 8)),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", LAYERS)
def test_traced_layer_follows_its_input(name):
    make, shape = LAYERS[name]
    layer, other, file = make().cuda(), torch.randn(shape, device="cuda"), io.BytesIO()
    save(trace(layer, torch.randn_like(other), check_trace=False), file)
    assert_close(load(io.BytesIO(file.getvalue()))(other), layer(other))
