import pytest
import torch
from test_watched import Net, train


@pytest.mark.parametrize("name", ["a/b.c", pytest.param("", id="long" * 100)])
def test_training(name):
    train(Net())


def test_bfloat16():
    Net().bfloat16()(torch.ones(2, 2).bfloat16())
