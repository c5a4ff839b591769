"""Makes torch's builder of extensions produce PTX with line numbers, on any build of torch."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from pytest_gpucheck.api.files import write_atomically
from pytest_gpucheck.device import inline_sources, toolkit
from pytest_gpucheck.device.simulator.extensions.card import architecture
from pytest_gpucheck.instrument.build import cache_folder
from pytest_gpucheck.instrument.patches import Patches

_LIBRARIES = "c10_cuda torch_cuda cuda cudart cublas cublasLt cudnn cufft curand cusolver cusparse nccl nvrtc"
_for_good = Patches()


@functools.cache
def _empty_libraries() -> str:
    """Linker scripts that add nothing, for the libraries that this machine lacks. Loading fills the gap."""
    folder = cache_folder() / "extensions" / "lib"
    for name in _LIBRARIES.split():
        if not (script := folder / f"lib{name}.so").exists():
            write_atomically(script, "/* Empty */\n")
    return str(folder)


@functools.cache
def _stand_in_headers() -> Path:
    """Copies in the cache, whose path and times outlive a new installation. Otherwise ninja would rebuild."""
    ours, folder = Path(__file__).with_name("include"), cache_folder() / "extensions" / "include"
    for header in ours.rglob("*.h"):
        copy, text = folder / header.relative_to(ours), header.read_bytes()
        if not copy.exists() or copy.read_bytes() != text:
            write_atomically(copy, text)
    return folder


def _is_cuda(device_type: object = "cpu", *args: object, **kwargs: object) -> bool:
    return device_type == "cuda"


def _include_paths(original: Callable[..., list[str]], *args: Any, **kwargs: Any) -> list[str]:
    """Torch's CUDA build brings the libraries' headers, which a toolkit may lack."""
    paths = original(*args, **kwargs)
    if _is_cuda(*args, **kwargs):
        paths += [*(str(folder / "include") for folder in toolkit.wheel_folders()), str(_stand_in_headers())]
    return list(dict.fromkeys(paths))


def _library_paths(original: Callable[..., list[str]], *args: Any, **kwargs: Any) -> list[str]:
    return [*original(*args, **kwargs), *([_empty_libraries()] if _is_cuda(*args, **kwargs) else [])]


def _arch_flags(original: Callable[..., list[str]], cflags: list[str] | None = None) -> list[str]:
    """TORCH_CUDA_ARCH_LIST names the real GPUs that the user builds for."""
    return (
        []
        if toolkit.TARGET.search(" ".join(cflags or []))
        else toolkit.for_the_simulator("", architecture()).split()
    )


def _write_ninja_file(original: Callable[..., None], **options: Any) -> None:
    if options["with_cuda"]:
        before, after = (" ".join(options[name] or []) for name in ("cuda_cflags", "cuda_post_cflags"))
        chosen = " ".join([after, *toolkit.TARGET.findall(before)])
        options["cuda_cflags"] = [toolkit.TARGET.sub("", before)]
        options["cuda_post_cflags"] = [toolkit.for_the_simulator(chosen, architecture())]
        if options["ldflags"]:
            options["ldflags"] = [*options["ldflags"], f"-L'{_empty_libraries()}'"]
    original(**options)


def _build_directory(original: Callable[..., str], name: str, verbose: bool) -> str:
    """Apart from the builds for a real GPU, or each kind of run would rebuild the other's."""
    root = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or cache_folder() / "extensions")
    folder = root / f"gpucheck-{sys.implementation.cache_tag}-torch-{torch.__version__}" / name
    folder.mkdir(parents=True, exist_ok=True)
    return str(folder)


def _jit_compile(original: Callable[..., Any], name: str, sources: Any, *args: Any, **kwargs: Any) -> Any:
    # As load_inline names it.
    inline_sources.remember(source for source in sources if Path(source).name == "cuda.cu")
    return original(name, sources, *args, **kwargs)


def install(builder: ModuleType) -> None:
    """`builder` is `torch.utils.cpp_extension`."""
    vars(builder)["CUDA_HOME"] = str(home) if (home := toolkit.find()) else None
    for name, around in {
        "include_paths": _include_paths,
        "library_paths": _library_paths,
        "_get_cuda_arch_flags": _arch_flags,
        "_write_ninja_file": _write_ninja_file,
        "_get_build_directory": _build_directory,
        "_jit_compile": _jit_compile,
    }.items():
        _for_good.wrap(builder, name, around)  # type: ignore[arg-type]
