"""A stand-in for the nvidia-smi program, with which test suites count the GPUs and monitors log them.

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
_ALIASES = {"gpu_name": "name", "gpu_uuid": "uuid", "gpu_bus_id": "pci.bus_id"}
_UNITS = {"memory": "MiB", "utilization": "%", "fan": "%", "power": "W"}
_NO_SENSOR = "[N/A]"
Gpu = dict[str, str]  # By the names of --query-gpu.


def idle_gpu(index: int, count: int, name: str, uuid: object, capability: str, mebibytes: int) -> Gpu:
    """Each process simulates its own devices, so this program sees none in use."""
    sensors = ("fan.speed", "temperature.gpu", "temperature.memory", "power.draw", "power.limit")
    return {
        "index": str(index),
        "count": str(count),
        "name": name,
        "uuid": f"GPU-{uuid}",
        "pci.bus_id": f"00000000:{index:02X}:00.0",
        "compute_cap": capability,
        **dict.fromkeys(("memory.total", "memory.free"), str(mebibytes)),
        **dict.fromkeys(("memory.used", "memory.reserved", "utilization.gpu", "utilization.memory"), "0"),
        **dict.fromkeys(sensors, _NO_SENSOR),
    }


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
        by_id = {gpu[field]: gpu for gpu in gpus for field in ("index", "uuid", "pci.bus_id")}
        gpus = [by_id[name] for name in options.id.split(",")]
    if not options.query_gpu:
        return [f"GPU {gpu['index']}: {gpu['name']} (UUID: {gpu['uuid']})" for gpu in gpus]
    fields = [_ALIASES.get(field.strip(), field.strip()) for field in options.query_gpu.split(",")]
    units = [_UNITS.get(field.partition(".")[0], "") for field in fields]
    rows = [[f"{field} [{unit}]" if unit else field for field, unit in zip(fields, units, strict=True)]]
    if "nounits" in options.format:
        units = [""] * len(fields)
    for gpu in gpus:
        values = zip((gpu[field] for field in fields), units, strict=True)
        rows.append([f"{value} {unit}" if unit and value != _NO_SENSOR else value for value, unit in values])
    return [", ".join(row) for row in rows["noheader" in options.format :]]


if __name__ == "__main__":
    try:
        print(*_lines(json.loads(sys.argv[1]), sys.argv[2:]), sep="\n")
    except KeyError as error:
        sys.exit(f"gpucheck's simulated GPU does not support {error.args[0]} in {_PROGRAM}")
