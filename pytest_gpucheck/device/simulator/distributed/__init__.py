"""`torch.distributed` on the simulated GPU: NCCL's streams and waits, with data moving over sockets."""

from __future__ import annotations

import torch


def install() -> None:
    if torch.distributed.is_available() and torch.distributed.is_gloo_available():
        from pytest_gpucheck.device.simulator import patching
        from pytest_gpucheck.device.simulator.distributed import (
            backend,
            kernels,
            lanes,
            reductions,
            sync_batch_norm,
        )

        for part in (lanes, reductions, backend, kernels, sync_batch_norm):
            part.install()
            patching.hide_from_dynamo(part)
