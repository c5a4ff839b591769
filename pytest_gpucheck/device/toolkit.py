"""Finds nvcc. Imports no torch."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path

INSTALL = "pip install 'pytest-gpucheck[nvcc]'"


def wheel_folders() -> list[Path]:
    """Where NVIDIA's wheels put their files: the `nvcc` extra's, and those of torch's CUDA build."""
    return [folder for entry in sys.path if (folder := Path(entry, "nvidia", "cu13").absolute()).is_dir()]


def find() -> Path | None:
    """The first folder with both nvcc and CUDA's headers."""
    chosen = [Path(folder) for name in ("CUDA_HOME", "CUDA_PATH") if (folder := os.environ.get(name))]
    on_path = [Path(nvcc).resolve().parents[1]] if (nvcc := shutil.which("nvcc")) else []
    for folder in (*chosen, *wheel_folders(), *on_path, Path("/usr/local/cuda")):
        if (folder / "bin" / "nvcc").exists() and (folder / "include" / "cuda_runtime.h").exists():
            return folder
    return None
