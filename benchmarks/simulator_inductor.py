"""Whether compiled OpInfo entries give the eager result on the simulator, with no finding, and how fast.

python benchmarks/simulator_inductor.py [--entries N] [--seed N] [--compiler inductor|aot_eager]
Needs Triton, expecttest and hypothesis. It runs itself under pytest with the default checks and empty caches.
An entry that Inductor cannot lower for the CPU either is torch's own fault, and is counted apart as xfailed.
"""

from __future__ import annotations

import argparse
import itertools
import os
import random
import re
import resource
import subprocess
import sys
import tempfile
from typing import Any

SAMPLE = "SIMULATOR_INDUCTOR_SAMPLE"


def is_comparable(entry: Any) -> bool:
    import torch

    is_random = "wrapper_set_seed" in getattr(getattr(entry.op, "__code__", None), "co_names", ())
    is_other = any(word in entry.name for word in ("empty", "sparse", "jiterator", "attention_forward"))
    return torch.float32 in entry.supported_dtypes("cuda") and not is_random and not is_other


def pytest_generate_tests(metafunc: Any) -> None:
    from torch.testing._internal.common_methods_invocations import op_db

    count, seed = map(int, os.environ[SAMPLE].split())
    chosen = random.Random(seed).sample(list(filter(is_comparable, op_db)), count)
    metafunc.parametrize("entry", chosen, ids=[entry.full_name for entry in chosen])


def test_compiled_is_eager(entry: Any) -> None:
    import pytest
    from torch._inductor.exc import InductorError

    try:
        compare(entry, "cuda")
    except InductorError as error:
        if lowering := re.search(r"LoweringException: .*\n +target: (.*)", str(error)):
            with pytest.raises(InductorError, match=re.escape(lowering[0])):
                compare(entry, "cpu")
            pytest.xfail(f"Inductor cannot lower this call of {lowering[1]} for the CPU either")
        raise


def compare(entry: Any, device: str) -> None:
    import torch
    from torch.utils._pytree import tree_leaves

    backward = entry.supports_autograd and torch.float32 in entry.supported_backward_dtypes("cuda")
    samples = itertools.islice(entry.sample_inputs(device, torch.float32, requires_grad=backward), 4)
    sample = max(samples, key=lambda one: sum(getattr(x, "numel", int)() for x in tree_leaves(one.input)))
    values = tree_leaves((sample.input, sample.args, sample.kwargs))
    inputs = [value for value in values if getattr(value, "requires_grad", False)]

    def forward(*args: Any, **kwargs: Any) -> Any:
        return entry.op(*args, **kwargs)

    def run(function: Any) -> list[Any]:
        results = tree_leaves(function(sample.input, *sample.args, **sample.kwargs))
        if roots := [result for result in results if getattr(result, "requires_grad", False)]:
            results += torch.autograd.grad(
                roots, inputs, list(map(torch.ones_like, roots)), allow_unused=True
            )
        return results

    torch.compiler.reset()
    torch.testing.assert_close(
        run(torch.compile(forward)), run(forward), equal_nan=True, atol=1e-4, rtol=1e-4
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--compiler", default="inductor")
    options, rest = parser.parse_known_args()
    command = [
        sys.executable,
        "-m",
        "pytest",
        __file__,
        "-qrfx",
        "--tb=short",
        "--show-capture=no",
        "--gpucheck",
    ]
    command += ["--gpucheck-device=sim", f"-ogpucheck_sim_compiler={options.compiler}", "--disable-warnings"]
    with tempfile.TemporaryDirectory() as cache:
        env = {"TORCHINDUCTOR_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache}
        env[SAMPLE] = f"{options.entries} {options.seed}"
        status = subprocess.run([*command, *rest], env=os.environ | env).returncode
    print(f"{options.compiler}: {sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]):.1f} s of CPU time")
    return status


if __name__ == "__main__":
    sys.exit(main())
