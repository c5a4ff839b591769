"""The names that CUDA, HIP and PyTorch give to launches, statuses and checks."""

from __future__ import annotations

import re

from pytest_gpucheck.checks.launches.reading.lexer import CHEVRONS, words_of

HIP_LAUNCH = "hipLaunchKernelGGL"
_SUFFIXES = [f"Launch{kind}Kernel{form}" for kind in ("", "Cooperative") for form in ("", "Ex", "ExC")]
RUNTIME_LAUNCHES = frozenset(prefix + suffix for prefix in ("cuda", "hip") for suffix in _SUFFIXES)
# These set no last error, so only the value that they return tells.
DRIVER_LAUNCHES = frozenset(("hipModuleLaunchKernel", *("cu" + suffix for suffix in _SUFFIXES)))
LAUNCH_CALLS = RUNTIME_LAUNCHES | DRIVER_LAUNCHES | {HIP_LAUNCH}
LAUNCHES = LAUNCH_CALLS | {CHEVRONS}

GETS_ERROR = frozenset(("cudaGetLastError", "hipGetLastError"))
PEEKS_ERROR = frozenset(("cudaPeekAtLastError", "hipPeekAtLastError"))
RETURNS_STATUS = GETS_ERROR | PEEKS_ERROR | RUNTIME_LAUNCHES | DRIVER_LAUNCHES
TORCH_CHECKS = frozenset(
    f"{p}_KERNEL_LAUNCH_CHECK" for p in ("C10_CUDA", "C10_HIP", "STD_CUDA", "TORCH_CUDA")
)
CLEARS_ERROR = frozenset(("C10_CUDA_CLEAR_ERROR", "C10_HIP_CLEAR_ERROR"))
IGNORES_VALUE = frozenset(("C10_CUDA_IGNORE_ERROR", "C10_HIP_IGNORE_ERROR"))
STATUS_NAMES = GETS_ERROR | PEEKS_ERROR | TORCH_CHECKS | CLEARS_ERROR

NEVER_RETURNS = words_of(
    "exit _Exit _exit quick_exit abort terminate rethrow_exception __builtin_unreachable __builtin_trap "
    "AT_ERROR C10_THROW_ERROR"
)
# With a first argument of false, these never return either. None of them reads the last error.
ASSERTIONS = words_of(
    "assert TORCH_CHECK TORCH_INTERNAL_ASSERT TORCH_CHECK_VALUE TORCH_CHECK_TYPE TORCH_CHECK_INDEX "
    "TORCH_CHECK_NOT_IMPLEMENTED STD_TORCH_CHECK AT_ASSERT AT_ASSERTM"
)
TESTS_ONLY_ITS_ARGUMENT = ASSERTIONS | {"C10_CUDA_CHECK", "AT_CUDA_CHECK", "C10_HIP_CHECK", "THCudaCheck"}
DEVICE_QUALIFIERS = frozenset(("__global__", "__device__"))
BINDING_BLOCKS = ("PYBIND11_MODULE", "TORCH_LIBRARY", "STABLE_TORCH_LIBRARY", "NB_MODULE")
TORCH_FOLDERS = ("torch/", "ATen/", "c10/", "THC/")

_PROBLEM = re.compile("check|error", re.IGNORECASE)
_SUBJECT = re.compile("launch|kernel|last|cuda|hip", re.IGNORECASE)
_NOT_A_CHECK = re.compile(r"(?i:clear|ignore|reset)|^(?:cuda|hip)(?:Get)?Error")


def sounds_like_a_check(name: str) -> bool:
    return bool(_PROBLEM.search(name) and _SUBJECT.search(name)) and not _NOT_A_CHECK.search(name)
