"""Finds nvcc, and chooses its flags. Imports no torch."""

from __future__ import annotations

import os
import re
import shutil
import sys
from pathlib import Path

INSTALL = "pip install 'pytest-gpucheck[nvcc]'"
# An option that chooses architectures, with its value.
TARGET = re.compile(
    r"""(?<!\S)['"]?(?:-gencode|--generate-code|--?arch|--gpu-architecture|-code|--gpu-code)['"]?[=\s]+\S+"""
)


def wheel_folders() -> list[Path]:
    """Where NVIDIA's wheels put their files: the `nvcc` extra's, and those of torch's CUDA build."""
    return [folder for entry in sys.path if (folder := Path(entry, "nvidia", "cu13").absolute()).is_dir()]


def find() -> Path | None:
    """The first folder with both nvcc and CUDA's headers."""
    chosen = [Path(given) for name in ("CUDA_HOME", "CUDA_PATH") if (given := os.environ.get(name))]
    on_path = [Path(nvcc).resolve().parents[1]] if (nvcc := shutil.which("nvcc")) else []
    for folder in (*chosen, *wheel_folders(), *on_path, Path("/usr/local/cuda")):
        if (folder / "bin" / "nvcc").exists() and (folder / "include" / "cuda_runtime.h").exists():
            return folder
    return None


def for_the_simulator(flags: str, card: int) -> str:
    """The user's nvcc flags, with PTX for this card, or for the oldest GPU named if all are newer."""
    named = re.findall(r"(?:sm|compute)_((\d+)[a-z]?)", " ".join(TARGET.findall(flags)))
    oldest, number = min(named, key=lambda name: int(name[1]), default=("", "0"))
    target = f"compute_{oldest if int(number) >= card else card}"
    return f"{TARGET.sub('', flags).replace(' -lineinfo', '')} -gencode=arch={target},code={target} -lineinfo"
