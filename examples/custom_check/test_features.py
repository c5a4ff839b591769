"""Run with: pytest --gpucheck --gpucheck-checks=precision examples/custom_check"""

import numpy as np
import pytest
import torch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def test_features_from_numpy():
    features = torch.from_numpy(np.ones((4, 8))).cuda()
    assert torch.nn.ReLU()(features).sum() == 32


def test_features_in_single_precision():
    features = torch.from_numpy(np.ones((4, 8))).float().cuda()
    assert torch.nn.ReLU()(features).sum() == 32
