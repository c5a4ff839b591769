"""Run gpucheck's own programs on your GPU and on the simulator, and list where they differ."""

from __future__ import annotations

import argparse
import dataclasses
import json
import tempfile
from pathlib import Path
from typing import Any

from pytest_gpucheck.api.files import BadFile, read_versioned, write_atomically

_KIND, _VERSION = "comparison", 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-k", default="", metavar="EXPRESSION", help="Choose programs, as with pytest's -k.")
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("gpucheck-comparison.json"),
        metavar="PATH",
        help="The file to attach to a bug report (default: %(default)s).",
    )


def main(arguments: argparse.Namespace) -> int:
    from pytest_gpucheck.commands.compare import runs

    _refuse_another_file(arguments.output)
    machine = runs.describe_machine()
    with tempfile.TemporaryDirectory(prefix="gpucheck-compare-") as scratch:
        print(f"Running the programs on the {machine.gpu}", flush=True)
        real = runs.run_programs(Path(scratch), "cuda", machine, arguments.k)
        print(f"Running them on a simulated {machine.nearest_card}", flush=True)
        simulated = runs.run_programs(Path(scratch), "sim", machine, arguments.k)
    report: dict[str, Any] = {"version": _VERSION, "kind": _KIND, "machine": dataclasses.asdict(machine)}
    report |= {"same": [], "different": [], "not compared": []}
    for name in real | simulated:
        on_gpu, on_simulator = real.get(name, runs.NOT_RUN), simulated.get(name, runs.NOT_RUN)
        group = runs.compared(on_gpu, on_simulator)
        verdicts = {"gpu": dataclasses.asdict(on_gpu), "simulator": dataclasses.asdict(on_simulator)}
        report[group].append(name if group == "same" else {"program": name, **verdicts})
        if group == "different":
            print(f"\n{name}\n  GPU:       {on_gpu}\n  simulator: {on_simulator}")
    try:
        write_atomically(arguments.output, json.dumps(report, indent=1) + "\n")
    except OSError as error:
        raise BadFile(f"cannot write {arguments.output}: {error.strerror}.") from None
    print(
        "",
        ", ".join(f"{len(report[group])} {group}" for group in ("same", "different", "not compared")),
        sep="\n",
    )
    print(f"The details are in {arguments.output}, which you can attach to a bug report.")
    return int(bool(report["different"]))


def _refuse_another_file(path: Path) -> None:
    try:
        is_ours = not path.exists() or (
            path.is_file() and read_versioned(path, _KIND, _VERSION).get("kind") == _KIND
        )
    except BadFile:
        is_ours = False
    if not is_ours:
        raise BadFile(f"--output: {path} exists, and is not an earlier comparison. Choose another path.")
