"""Whether the simulated A100 accepts and refuses the types that OpInfo lists for CUDA.

python benchmarks/simulator_types.py [--samples N] [--real] [ENTRY ...]
Needs expecttest and hypothesis. As in torch's own test of these lists, a listed type must pass one sample,
and any other must fail one. Samples are tried until that has happened. That test never tries a
complex32 that is not listed, so such a list says nothing about it.
"""

from __future__ import annotations

import argparse
import collections
import itertools
import sys
import warnings
from typing import Any

import torch

from pytest_gpucheck.device import gaps, simulator


def errors(entry: Any, dtype: torch.dtype, samples: int) -> Any:
    """Yields None for a sample that passes."""
    try:
        for sample in itertools.islice(entry.sample_inputs("cuda", dtype), samples):
            try:
                entry(sample.input, *sample.args, **sample.kwargs)
                yield None
            except Exception as error:
                yield error
    except Exception as error:
        yield error


def verdict(entry: Any, dtype: torch.dtype, samples: int) -> tuple[str, object]:
    is_listed, last = dtype in entry.supported_dtypes("cuda"), None
    tried = False
    for last in errors(entry, dtype, samples):
        tried = True
        if gaps.behind(last):
            return "not simulated", last
        if (last is None) == is_listed:
            return "accepted" if is_listed else "refused", last
    return ("wrongly refused" if is_listed else "wrongly accepted") if tried else "without samples", last


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=40, help="at most, per entry and type")
    parser.add_argument("entries", nargs="*")
    parser.add_argument(
        "--real", action="store_true", help="ask a GPU, or nullcuda, whether the lists are right"
    )
    options = parser.parse_args()
    if not options.real:
        simulator.install(1)
    warnings.simplefilter("ignore")
    from torch.testing._internal.common_device_type import onlyCPU
    from torch.testing._internal.common_dtype import all_types_and_complex_and
    from torch.testing._internal.common_methods_invocations import op_db

    counts: collections.Counter[str] = collections.Counter()
    for entry in op_db:
        is_for_the_cpu = onlyCPU in entry.decorators
        if is_for_the_cpu or (options.entries and entry.name not in options.entries):
            continue
        notes = collections.defaultdict(list)
        for dtype in all_types_and_complex_and(torch.bool, torch.half, torch.bfloat16, torch.chalf):
            if dtype is torch.chalf and dtype not in entry.supported_dtypes("cuda"):
                continue
            kind, error = verdict(entry, dtype, options.samples)
            counts[kind] += 1
            if kind.startswith(("wrongly", "not")):
                notes[kind, " ".join(str(error or "").split())[:150]].append(
                    str(dtype).removeprefix("torch.")
                )
        for (kind, text), dtypes in notes.items():
            print(f"{entry.full_name}: {kind}: {', '.join(dtypes)} {text}", flush=True)
    print(f"torch {torch.__version__}:", ", ".join(f"{count} {kind}" for kind, count in counts.most_common()))
    refusals = counts["refused"] + counts["wrongly accepted"]
    print(f"{counts['refused'] / max(refusals, 1):.1%} of CUDA's {refusals} refusals")
    return bool(counts["wrongly refused"])


if __name__ == "__main__":
    sys.exit(main())
