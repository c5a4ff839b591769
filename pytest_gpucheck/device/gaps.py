"""Keeps count of what the simulator was asked for and cannot do. Imports no torch."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from subprocess import CalledProcessError

_PREFIX = "gpucheck's simulated GPU does not support "
_RAW_CUDA = "code that calls CUDA itself, such as a compiled extension"
# What code that goes round the simulator runs into, as regular expressions.
_SYMPTOMS = {
    "Found no NVIDIA driver": _RAW_CUDA,
    "CUDA driver version is insufficient": _RAW_CUDA,
    "no CUDA-capable device is detected": _RAW_CUDA,
    "libcuda.so.1: cannot open": _RAW_CUDA,
    "libc10_cuda.so: cannot open": _RAW_CUDA,
    "CUDA_HOME (environment variable is not set|does not exist)": _RAW_CUDA,
    # An extension that is built during the test, on a machine with no CUDA toolkit or only a part of one.
    "cannot find -l(c10_cuda|torch_cuda|cuda|cublas|curand|cusparse|cufft|cudnn|nvrtc|nccl)": _RAW_CUDA,
    r"fatal error: (cuda\w*|cublas\w*|curand\w*|cusparse|cufft|cudnn|nccl)\.h: No such file": _RAW_CUDA,
    r"nvcc: (command )?not found|nvcc: No such file": _RAW_CUDA,
    "NVML Shared Library Not Found": "NVML",
    "Unable to handle autograd's threading": "backward() in a forked child after one in its parent",
}
_features: list[str] = []
_native_sources: list[Callable[[], Iterable[str]]] = []


class NotSimulated(NotImplementedError):
    """Creating one is enough to count the test as not checked, so code that catches it hides nothing."""

    def __init__(self, feature: str) -> None:
        feature = feature.removeprefix(_PREFIX)  # As when it is unpickled.
        super().__init__(message(feature))
        note(feature)


def message(feature: str) -> str:
    return _PREFIX + feature


def note(feature: str) -> None:
    if feature not in _features:
        _features.append(feature)


def add_source(take_features: Callable[[], Iterable[str]]) -> None:
    """For native code, which keeps its own list and raises errors with the text of `message`."""
    _native_sources.append(take_features)


def take() -> list[str]:
    """The messages for the features asked for since the last call."""
    for source in _native_sources:
        for feature in source():
            note(feature)
    taken = [message(feature) for feature in _features]
    del _features[: len(taken)]
    return taken


def behind(error: BaseException | None) -> str | None:
    """The message of the gap that caused `error`. It goes by text, which survives threads and processes."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if isinstance(error, CalledProcessError | FileNotFoundError) and "nvidia-smi" in str(error):
            return message("this use of nvidia-smi")
        for text in error.args:
            if isinstance(text, str) and (match := re.search(re.escape(_PREFIX) + ".*", text)):
                return match[0]
            for symptom, feature in _SYMPTOMS.items():
                if isinstance(text, str) and re.search(symptom, text):
                    return message(feature)
        error = error.__cause__ or error.__context__
    return None
