"""CUDA tensors sent to another process. As with a CPU tensor, the storage moves into shared memory."""

from __future__ import annotations

from typing import Any

import torch

from pytest_gpucheck.device.simulator.library import native
from pytest_gpucheck.device.simulator.patching import cuda


def _share(storage: Any) -> tuple[object, ...]:
    """Torch pickles the handle, here a CPU storage, and passes the other fields to `_open`."""
    cuda.current_stream(storage.device).synchronize()
    if (size := storage.nbytes()) and not hasattr(storage, "_shared_on_host"):
        storage._shared_on_host = torch.UntypedStorage._new_shared(size)
        native.place_in(storage._cdata, storage._shared_on_host._cdata)
    return storage.device.index, getattr(storage, "_shared_on_host", None), size, 0, None, 0, None, False


def _open(device: int, handle: Any, *unused: object) -> torch.UntypedStorage:
    storage: Any = torch.UntypedStorage(0, device=torch.device("cuda", device))
    native.place_in(storage._cdata, handle._cdata)
    storage._shared_on_host = handle
    return storage  # type: ignore[no-any-return]


def install() -> None:
    storage: Any = torch.UntypedStorage
    storage._share_cuda_ = _share
    storage._new_shared_cuda = staticmethod(_open)
    storage._release_ipc_counter_cuda = staticmethod(lambda *args, **kwargs: None)
