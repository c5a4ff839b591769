"""Compiles our native sources against the installed torch, once per torch build and Python version."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType

from filelock import FileLock

from pytest_gpucheck.api.check import CannotStart
from pytest_gpucheck.instrument.versions import import_torch

_INSTALL_COMPILER = "Install one (Debian, Ubuntu: apt install g++; Fedora: dnf install gcc-c++), or set CXX."


def cache_folder() -> Path:
    if chosen := os.environ.get("GPUCHECK_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pytest-gpucheck"


def torch_folder() -> Path:
    return Path(str(import_torch().__file__)).parent


def build(name: str, folder: Path, generated: Mapping[str, str] | None = None) -> Path:
    """The shared library made from the C and C++ files in `folder`; `generated` holds further headers."""
    torch = import_torch()
    if sys.platform != "linux":
        raise CannotStart(f"it has only been built for Linux, and this is {platform.system()}.")
    files = sorted(path for path in folder.iterdir() if path.suffix in (".c", ".cpp", ".h"))
    # This file is part of the key since it holds the compiler's flags.
    contents = [path.read_bytes() for path in (*files, Path(__file__))]
    identity = (torch.__version__, torch.version.git_version, sys.version, platform.machine(), generated)
    key = hashlib.sha256(repr((identity, contents)).encode()).hexdigest()[:16]
    library = cache_folder() / f"{name}-{key}.so"
    if library.exists():
        return library
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(library.with_suffix(".lock")):  # Parallel workers wait for the first.
            if not library.exists():
                _compile(name, files, generated or {}, library)
    except OSError as error:
        raise CannotStart(
            f"its native part cannot be written ({error}). Set GPUCHECK_CACHE to a writable folder."
        ) from None
    return library


def load_module(name: str, library: Path) -> ModuleType:
    """One of the Python modules that a built library defines."""
    spec = importlib.util.spec_from_file_location(name, library)
    assert spec is not None
    return importlib.util.module_from_spec(spec)


def _compiler() -> list[str]:
    if chosen := shlex.split(os.environ.get("CXX", "")):
        if not shutil.which(chosen[0]):
            raise CannotStart(f"it needs a C++20 compiler, and CXX names '{chosen[0]}', which was not found.")
        return chosen
    for name in ("c++", "g++", "clang++"):
        if shutil.which(name):
            return [name]
    raise CannotStart(f"it needs a C++20 compiler, and none was found. {_INSTALL_COMPILER}")


def _python_headers() -> str:
    folder = sysconfig.get_path("include")
    if not Path(folder, "Python.h").exists():
        package = f"python{sysconfig.get_python_version()}-dev"
        raise CannotStart(
            f"it needs Python's headers, which are not in {folder}. "
            f"Install them (Debian, Ubuntu: apt install {package}; Fedora: dnf install python3-devel)."
        )
    return folder


def _compile(name: str, files: list[Path], generated: Mapping[str, str], library: Path) -> None:
    torch, root = import_torch(), torch_folder()
    compiler, python_headers = _compiler(), _python_headers()
    print(f"gpucheck: building the {name} for torch {torch.__version__}, once", file=sys.stderr, flush=True)

    def run(*arguments: str | Path) -> None:
        done = subprocess.run([*compiler, *arguments], capture_output=True, text=True, errors="replace")
        if done.returncode:
            log = library.with_suffix(".log")
            log.write_text(done.stdout + done.stderr, encoding="utf-8")
            first = next((line for line in done.stderr.splitlines() if "error" in line), "no message")
            raise CannotStart(
                f"{compiler[0]} cannot build its native part for torch {torch.__version__} "
                f"({first.strip()}). It needs a C++20 compiler and a torch that this release knows. "
                f"The full output is in {log}"
            )

    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        for header, text in generated.items():
            Path(scratch, header).write_text(text, encoding="utf-8")
        # Without NDEBUG, RecordFunction has another layout than in torch's own build.
        common = ["-O2", "-DNDEBUG", "-fPIC", "-I", scratch, "-isystem", python_headers]
        abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
        language = {".c": ["-x", "c"], ".cpp": ["-std=c++20", abi, "-isystem", str(root / "include")]}

        def compile_one(source: Path) -> Path:
            output = Path(scratch, source.name + ".o")
            run(*common, *language[source.suffix], "-c", source, "-o", output)
            return output

        with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
            objects = list(pool.map(compile_one, [path for path in files if path.suffix in language]))
        linked = Path(scratch, library.name)
        run("-shared", *objects, "-L", root / "lib", "-lc10", "-ltorch_cpu", "-o", linked)
        linked.replace(library)
