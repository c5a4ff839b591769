"""Compiles our native sources against the installed torch, once per torch build and Python version."""

from __future__ import annotations

import contextlib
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
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from types import ModuleType

from pytest_gpucheck.api.check import CannotStart
from pytest_gpucheck.instrument.versions import import_torch

_INSTALL_COMPILER = "Install one (Debian, Ubuntu: apt install g++; Fedora: dnf install gcc-c++), or set CXX."
_SECONDS_BETWEEN_SIGNS_OF_LIFE = 10
_KEY_LENGTH = 16
_SOURCES = (".c", ".cpp", ".h")
# For a part that a first run waits for. GCC collects no garbage below 2 GB, and inlines in one pass.
QUICK_TO_COMPILE = ("-O1", "--param=ggc-min-heapsize=2000000", "--param=early-inlining-insns=0")

# Set by whoever captures the process's output, so that the user still sees why the run is waiting.
uncaptured: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext


def cache_folder() -> Path:
    if chosen := os.environ.get("GPUCHECK_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pytest-gpucheck"


def torch_folder() -> Path:
    return Path(str(import_torch().__file__)).parent


def build(
    name: str,
    folders: Sequence[Path],
    generated: Mapping[str, str] | None = None,
    *,
    uses_torch: bool = True,
    flags: Sequence[str] = (),
) -> Path:
    """The shared library made from the C and C++ files in `folders`; `generated` holds further headers.

    `flags` go to the compiler and the linker. A part that uses no torch serves every torch and Python.
    """
    if sys.platform != "linux":
        raise CannotStart(f"it has only been built for Linux, and this is {platform.system()}.")
    files = [path for folder in folders for path in sorted(folder.iterdir()) if path.suffix in _SOURCES]
    # This file is part of the key since it holds the compiler's flags.
    contents = [path.read_bytes() for path in (*files, Path(__file__))]
    identity = [platform.machine(), generated, list(flags), _users_flags()]
    if uses_torch:
        identity += [import_torch().__version__, import_torch().version.git_version, sys.version]
    key = hashlib.sha256(repr((identity, contents)).encode()).hexdigest()[:_KEY_LENGTH]
    library = cache_folder() / f"{name}-{key}.so"
    try:
        if not _is_whole(library):
            from filelock import FileLock  # It takes longer to import than a cached part takes to load.

            library.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(library.with_suffix(".lock")):  # Parallel workers wait for the first.
                if not _is_whole(library):
                    _compile(name, files, generated or {}, library, uses_torch, flags)
    except OSError as error:
        raise CannotStart(
            f"its native part cannot be written ({error}). Set GPUCHECK_CACHE to a writable folder."
        ) from None
    return library


def distrust_cache() -> None:
    """Each part is built again at its next use."""
    for digest in cache_folder().glob(f"*-{'?' * _KEY_LENGTH}.sha256"):
        digest.unlink()


def _digest(library: Path) -> bytes:
    return hashlib.sha256(library.read_bytes()).hexdigest().encode()


def _is_whole(library: Path) -> bool:
    """Loading a library that was cut short, as by a CI cache's failed restore, kills the process."""
    digest = library.with_suffix(".sha256")
    return library.exists() and digest.exists() and digest.read_bytes() == _digest(library)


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


def _users_flags() -> list[str]:
    return [word for word in shlex.split(os.environ.get("CXX", "")) if word.startswith("-")]


def _python_headers() -> str:
    folder = sysconfig.get_path("include")
    if not Path(folder, "Python.h").exists():
        package = f"python{sysconfig.get_python_version()}-dev"
        raise CannotStart(
            f"it needs Python's headers, which are not in {folder}. "
            f"Install them (Debian, Ubuntu: apt install {package}; Fedora: dnf install python3-devel)."
        )
    return folder


def _say(text: str) -> None:
    with uncaptured():
        print(f"gpucheck: {text}", file=sys.stderr, flush=True)


def _compile(
    name: str,
    files: list[Path],
    generated: Mapping[str, str],
    library: Path,
    uses_torch: bool,
    flags: Sequence[str],
) -> None:
    compiler, target = _compiler(), ""
    # Without NDEBUG, RecordFunction has another layout than in torch's own build.
    common = [
        "-O2",
        "-DNDEBUG",
        "-fPIC",
        "-fno-semantic-interposition",
        "-Wall",
        *flags,
        *(word for word in _users_flags() if word[1] == "O"),
    ]
    language = {".c": ["-x", "c"], ".cpp": ["-std=c++20"]}
    libraries: list[str] = []
    if uses_torch:
        torch, root = import_torch(), torch_folder()
        target = f" for torch {torch.__version__}"
        common += ["-isystem", _python_headers()]
        abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
        language[".cpp"] += [abi, "-isystem", str(root / "include")]
        libraries = ["-L", str(root / "lib"), "-lc10", "-ltorch_cpu"]
    _say(f"building the {name}{target}, once")
    log = library.with_suffix(".log")  # The compiler's errors and warnings, if it has any.
    log.unlink(missing_ok=True)

    def run(*arguments: str | Path) -> None:
        done = subprocess.run([*compiler, *arguments], capture_output=True, text=True, errors="replace")
        if output := done.stdout + done.stderr:
            with log.open("a", encoding="utf-8") as file:
                file.write(output)
        if done.returncode:
            first = next((line for line in done.stderr.splitlines() if "error" in line), "no message")
            raise CannotStart(
                f"{compiler[0]} cannot build its native part{target} "
                f"({first.strip()}). It needs a C++20 compiler and a torch that this release knows. "
                f"The full output is in {log}"
            )

    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        for header, text in generated.items():
            Path(scratch, header).write_text(text, encoding="utf-8")
        if uses_torch and len(units := [path for path in files if path.suffix == ".cpp"]) > 1:
            # Reading torch's headers takes longer than compiling our code, so it is done once.
            together = Path(scratch, "together.cpp")
            together.write_text("".join(f'#include "{path}"\n' for path in units), encoding="utf-8")
            files = [together, *(path for path in files if path not in units)]
        objects = {path: Path(scratch, path.name + ".o") for path in files if path.suffix in language}
        began = time.monotonic()
        with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
            jobs = [
                pool.submit(run, *common, "-I", scratch, *language[source.suffix], "-c", source, "-o", output)
                for source, output in objects.items()
            ]
            while wait(jobs, _SECONDS_BETWEEN_SIGNS_OF_LIFE).not_done:
                _say(f"  still compiling, after {time.monotonic() - began:.0f} s")
        for job in jobs:
            job.result()
        linked = Path(scratch, library.name)
        run("-shared", *flags, *objects.values(), *libraries, "-o", linked)
        library.with_suffix(".sha256").write_bytes(_digest(linked))
        linked.replace(library)
