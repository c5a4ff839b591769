"""Keeps count of what the simulator was asked for and cannot do. Imports no torch."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from subprocess import CalledProcessError
from traceback import walk_tb

from pytest_gpucheck.device.toolkit import INSTALL

_PREFIX = "gpucheck's simulated GPU does not support "
_RAW_CUDA = "code that calls CUDA itself, through the driver or NVIDIA's libraries"
_NO_NVCC = f"building a CUDA extension without nvcc and ninja. Run: {INSTALL}"
# What code that goes round the simulator runs into, as regular expressions.
_SYMPTOMS = {
    "Found no NVIDIA driver": _RAW_CUDA,
    "CUDA driver version is insufficient": _RAW_CUDA,
    "no CUDA-capable device is detected": _RAW_CUDA,
    "libcuda.so.1: cannot open": _RAW_CUDA,
    "libc10_cuda.so: cannot open": _RAW_CUDA,
    # An extension that is built during the test, on a machine with no CUDA toolkit or only a part of one.
    "cannot find -l(c10_cuda|torch_cuda|cuda|cublas|curand|cusparse|cufft|cudnn|nvrtc|nccl)": _RAW_CUDA,
    r"fatal error: (cuda\w*|cublas\w*|curand\w*|cusparse|cufft|cudnn|nccl)\.h: No such file": _RAW_CUDA,
    r"(?i)cu(blas|sparse|solver)\w+\W (is undefined|was not declared|does not name a type)": _RAW_CUDA,
    "CUDA_HOME (environment variable is not set|does not exist)": _NO_NVCC,
    r"nvcc: (command )?not found|nvcc: No such file|Ninja is required to load": _NO_NVCC,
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
    """The message of the gap that caused `error`. It goes by text, which survives threads and processes.

    A failed assertion is the test's own, whatever it quotes. So is an error that was merely raised while a
    gap was being handled, as in a fallback.
    """
    seen = set()
    while isinstance(error, Exception) and id(error) not in seen:
        seen.add(id(error))
        if isinstance(error, CalledProcessError | FileNotFoundError) and "nvidia-smi" in str(error):
            return message("this use of nvidia-smi")
        if not isinstance(error, AssertionError):
            for text in error.args:
                if isinstance(text, str) and (gap := _named_in(text)):
                    return gap
        error = error.__cause__ or (error.__context__ if _expected_another_error(error) else None)
    return None


def _named_in(text: str) -> str | None:
    text = text.rpartition("During handling of the above exception")[2]  # It may be a child's traceback.
    if re.search(r"^AssertionError\b", text, re.MULTILINE):
        return None
    if match := re.search(re.escape(_PREFIX) + ".*", text):
        return match[0]
    return next(
        (message(feature) for symptom, feature in _SYMPTOMS.items() if re.search(symptom, text)), None
    )


def _expected_another_error(error: Exception) -> bool:
    """`pytest.raises` and `assertRaisesRegex` have then caught the gap, and found the wrong words in it."""
    innermost = [
        (frame.f_globals.get("__name__"), frame.f_code.co_name) for frame, _ in walk_tb(error.__traceback__)
    ][-2:]
    return ("_pytest.raises", "__exit__") in innermost or ("unittest.case", "__exit__") in innermost
