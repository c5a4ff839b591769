"""Derives the simulator's operator_rules.txt: which calls CUDA's kernels accept and refuse.

    python scripts/operator_rules/derive.py [--work FOLDER]

It needs torch's CUDA build, expecttest, hypothesis, cc and nm, and no GPU. With --work it keeps the calls and
what the kernels said to them, and reuses what it finds there.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from calls import TYPE_NAMES, has_kernel

HERE = Path(__file__).resolve().parent
RULES = HERE.parents[1] / "pytest_gpucheck" / "device" / "simulator" / "operator_rules.txt"
NULLCUDA = HERE.parents[1] / "tests" / "nullcuda" / "run"
HEADER = """\
# Made by scripts/operator_rules/derive.py. Do not edit. native/rules.h says what the columns mean.
torch\t{version}
"""
# A call that gets this far has passed the checks: the rest is what nullcuda lacks, or garbage that it left.
PAST_THE_CHECKS = re.compile(
    r"NVRTC|CUDA error|cusolver error|cuFFT error|cuDNN|out of memory|overflow|INTERNAL ASSERT|SymInt"
    r"|negative|out of range|signal size|Could not run"
)
ABOUT_TYPES = re.compile(r"not implemented for|scalar type|is not supported")
LACKED_TYPE = re.compile(r"(?:not implemented for '|support tensors of type: |Unsupported dtype )(\w+)")
HALVES = {"Half", "BFloat16", "ComplexHalf"}
SAME_DEVICE = "Expected all tensors to be on the same device"
Row = dict[str, Any]
Rule = tuple[str, ...]


def without_libraries(work: Path) -> Path:
    """NVIDIA's libraries crash on nullcuda's handles. These open as if they worked, and then fail."""
    libraries = Path(torch.__file__).with_name("lib").glob("libtorch_cuda*.so")
    symbols = subprocess.check_output(["nm", "-Du", *libraries], text=True)
    names = {"nvrtcVersion", "nvrtcGetErrorString"}
    names |= set(re.findall(r" ((?:nvrtc|cublas|cusolver|cusparse|cufft)\w+)", symbols))
    source = "".join(
        f'const char *{name}(void) {{ return "left out"; }}\n'
        if name.endswith(("String", "ErrorName"))
        else f"int {name}(void) {{ return {int(not re.search('Create|Set|Destroy', name))}; }}\n"
        for name in sorted(names)
    )
    library = work / f"libnvrtc.so.{str(torch.version.cuda).split('.')[0]}"  # Torch opens it by this name.
    (versions := work / "versions").write_text(f"{library.name} {{ nvrtc*; }};")
    linking = f"-Wl,-soname,{library.name},--version-script,{versions}"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", linking, "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    return library


def observations(work: Path) -> list[Row]:
    calls, rows = work / "calls.pt", work / "rows.jsonl"
    if not calls.exists():
        subprocess.run([sys.executable, "-B", HERE / "calls.py", calls], check=True)
    if not rows.exists():
        env = {**os.environ, "LD_PRELOAD": str(without_libraries(work))}
        subprocess.run(
            ["bash", NULLCUDA, sys.executable, HERE / "probes.py", calls, rows], env=env, check=True
        )
    return [json.loads(line) for line in rows.read_text().splitlines()]


def refusal(outcome: list[str] | None) -> tuple[str, ...] | None:
    return None if outcome is None or PAST_THE_CHECKS.search(outcome[1]) else tuple(outcome)


def types_in(signature: Iterable[str]) -> list[str]:
    return [name for word in signature if (name := word.removesuffix("()")) in TYPE_NAMES.values()]


def commonest(errors: list[tuple[str, ...] | None]) -> tuple[str, ...] | None:
    """If all are refusals, and differ at most in the name of the kernel."""
    if not all(errors) or len({re.sub(r'^".*"', "", error[1]) for error in errors}) > 1:
        return None
    return max(sorted(errors), key=errors.count)


def unanimous(rows: list[Row]) -> Iterator[tuple[tuple[str, ...], tuple[str, ...], list[Row]]]:
    """The patterns whose every call CUDA refused. Flags and kinds of numbers count only where they must."""

    def grouped(rows: list[Row], loosely: bool) -> dict[tuple[str, ...], list[Row]]:
        groups = defaultdict(list)
        for row in rows:
            words = ("*" if loosely and re.match("true|false|#", word) else word for word in row["signature"])
            groups[(row["name"], *words)].append(row)
        return groups

    for pattern, group in grouped(rows, loosely=True).items():
        is_split = not commonest([refusal(row["cuda"]) for row in group])
        for exact, part in (grouped(group, loosely=False) if is_split else {pattern: group}).items():
            if error := commonest([refusal(row["cuda"]) for row in part]):
                yield exact, error, part


def refused_types(rows: list[Row]) -> Iterator[Rule]:
    for (name, *pattern), error, group in unanimous(rows):
        if not ABOUT_TYPES.search(error[1]) or all(row["cpu"] for row in group):
            continue
        # The CPU saves other types for a backward kernel than CUDA does, and cuDNN has checks of its own.
        if LACKED_TYPE.search(error[1]) or not re.search("backward|convolution", name):
            yield "refuse", name, " ".join(pattern), *error


def lacked_types(rows: list[Row]) -> Iterator[Rule]:
    """The simulator widens half precision unless CUDA lacks it too, and other types only if CUDA has them."""
    said = defaultdict(list)
    for row in rows:
        if row["cpu"] and (lacked := LACKED_TYPE.search(row["cpu"][1])) and lacked[1] in TYPE_NAMES.values():
            said[row["name"], lacked[1]].append(row)
    for (name, lacked), group in said.items():
        errors = [refusal(row["cuda"]) for row in group]
        if all(errors) and (lacked in HALVES or any(row["cuda"] != row["cpu"] for row in group)):
            yield "lack", name, lacked, *max(sorted(errors), key=errors.count)
        elif lacked not in HALVES and any(row["cuda"] is None for row in group):
            yield "widen", name, lacked, "", ""


def nondeterministic(rows: list[Row]) -> Iterator[Rule]:
    for (name, *pattern), (_, message), group in unanimous(rows):
        caller, alerts, _ = message.partition(" does not have a deterministic implementation")
        if alerts and not any("deterministic" in str(row["cpu"]) for row in group):
            yield "alert", name, " ".join(pattern), "", caller


def refused_scalars(rows: list[Row]) -> Iterator[Rule]:
    said = defaultdict(list)
    for row in rows:
        if not refusal(row["cuda"]) and "backward" not in row["name"]:
            said[row["name"], row["argument"]].append(refusal(row["mixed"]))
    for (name, argument), errors in said.items():
        if all(error and "device" in error[1] for error in errors):
            kind, message = min(errors)
            own = "" if message.startswith(SAME_DEVICE) else message.replace("cuda:0", "{device}")
            yield "scalar", name, argument, "", kind if own else "", own


def only_on_the_cpu() -> Iterator[Rule]:
    runs = torch._C._dispatch_has_computed_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        # The simulator's own attention calls the CPU's with tensors on the device.
        if name.startswith("aten::") and not re.search("attention_for_cpu|pin", name):
            for layout in ("", "Sparse", "SparseCsr"):
                if has_kernel(name, f"{layout}CPU") and not runs(name, f"{layout}CUDA"):
                    yield "missing", name.removeprefix("aten::"), f"{layout}CUDA", "", "", ""


def merged(rules: Iterable[Rule]) -> Iterator[Rule]:
    """Rules that differ only in their first type become one, with T in its place."""
    types = defaultdict(set)
    for kind, name, pattern, error, message in rules:
        first = next(iter(types_in(pattern.split())), "T")
        shared = re.sub(rf"\b{first}\b", "T", pattern), error, re.sub(rf"\b{first}\b", "{T}", message)
        types[(kind, name, *shared)].add(first)
    for (kind, name, pattern, error, message), names in types.items():
        if kernel := re.fullmatch(r'"(.*)" not implemented for .{T}.', message):
            error, message = "", kernel[1]
        yield (
            kind,
            name,
            pattern,
            "*" if len(names) == len(TYPE_NAMES) else " ".join(sorted(names)),
            error,
            message,
        )


def derive(rows: list[Row]) -> list[Rule]:
    of_kind = defaultdict(list)
    for row in rows:
        of_kind[row["kind"]].append(row)
    typed = [
        *refused_types(of_kind["type"]),
        *lacked_types(of_kind["type"]),
        *nondeterministic(of_kind["deterministic"]),
    ]
    return [
        *merged(rule for rule in typed if "?" not in rule[2]),
        *refused_scalars(of_kind["scalar"]),
        *only_on_the_cpu(),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path)
    with tempfile.TemporaryDirectory() as scratch:
        rules = derive(observations((parser.parse_args().work or Path(scratch)).resolve()))
    lines = sorted("\t".join((name, kind, *rest)).rstrip() + "\n" for kind, name, *rest in rules)
    RULES.write_text(HEADER.format(version=torch.__version__.partition("+")[0]) + "".join(lines))
    print(f"{len(lines)} rules are in {RULES}")


if __name__ == "__main__":
    main()
