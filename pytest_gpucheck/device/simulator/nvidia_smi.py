"""A stand-in for the nvidia-smi program, with which test suites count the GPUs.

It also runs as that program, so it imports only the standard library.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

_PROGRAM = "nvidia-smi"
_ALIASES = {"gpu_name": "name", "gpu_uuid": "uuid"}
Gpu = dict[str, str]  # By the names of --query-gpu.


def put_on_path(gpus: list[Gpu], cache: Path) -> None:
    """Unless there is a real one. Raises OSError."""
    ours = str(cache / f"{_PROGRAM}-")
    folders = [folder for folder in os.get_exec_path() if not folder.startswith(ours)]
    if shutil.which(_PROGRAM, path=os.pathsep.join(folders)):
        return
    script = f'#!/bin/sh\nexec {shlex.join([sys.executable, "-IS", __file__, json.dumps(gpus)])} "$@"\n'
    program = Path(ours + hashlib.sha256(os.fsencode(script)).hexdigest()[:16], _PROGRAM)
    if not program.exists():
        program.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=program.parent, delete=False) as draft:
            draft.write(os.fsencode(script))
        Path(draft.name).chmod(0o755)
        Path(draft.name).replace(program)
    os.environ["PATH"] = os.pathsep.join([*folders, str(program.parent)])


def _lines(gpus: list[Gpu], arguments: list[str]) -> list[str]:
    """Raises KeyError for what is not simulated."""
    parser = argparse.ArgumentParser(_PROGRAM)
    parser.add_argument("-L", "--list-gpus", action="store_true")
    parser.add_argument("-i", "--id", default="")
    parser.add_argument("--query-gpu")
    parser.add_argument("--format", default="csv")
    options, unknown = parser.parse_known_args(arguments)
    if unknown:
        raise KeyError(unknown[0])
    if options.id:
        by_id = {gpu[field]: gpu for gpu in gpus for field in ("index", "uuid")}
        gpus = [by_id[name] for name in options.id.split(",")]
    if not options.query_gpu:
        return [f"GPU {gpu['index']}: {gpu['name']} (UUID: {gpu['uuid']})" for gpu in gpus]
    fields = [_ALIASES.get(field.strip(), field.strip()) for field in options.query_gpu.split(",")]
    units = ["MiB" * field.startswith("memory.") for field in fields]
    rows = [[f"{field} [{unit}]" if unit else field for field, unit in zip(fields, units, strict=True)]]
    if "nounits" in options.format:
        units = [""] * len(fields)
    rows += [
        [f"{gpu[field]} {unit}".strip() for field, unit in zip(fields, units, strict=True)] for gpu in gpus
    ]
    return [", ".join(row) for row in rows["noheader" in options.format :]]


if __name__ == "__main__":
    try:
        print(*_lines(json.loads(sys.argv[1]), sys.argv[2:]), sep="\n")
    except KeyError as error:
        sys.exit(f"gpucheck's simulated GPU does not support {error.args[0]} in {_PROGRAM}")
