"""The tap's events against what the simulator's kernels really do, for a seeded slice of OpInfo."""

import json
import os
import subprocess
import sys
from pathlib import Path

import harness
import pytest

# The first names have each been wrong by some route. We make the tap wrong about the last three.
PROGRAM = """
import json, random
from pytest_gpucheck.device import effects, events
from tap_truth import compare

NAMES = '''index_put gather take masked_fill nn.functional.embedding nn.functional.batch_norm linalg.lu sgn
    nn.functional.mse_loss conj_physical uniform resize_ sparse.sampled_addmm i0 erfinv frac'''.split()
effects._EFFECTS["aten::i0"] = [effects.Effect("self", events.NOTHING)]
effects._EFFECTS["aten::erfinv_"] = [effects.Effect("self", events.READ)]
effects._EFFECTS["aten::frac_"] = [effects.Effect("self", events.WRITE)]

def choose(entries):
    named = [entry for entry in entries if entry.full_name in NAMES]
    return named + random.Random(0).sample(entries, 20)

comparison = compare(choose)
print(json.dumps({"differences": sorted(comparison.differences, key=str), "counts": comparison.counts}))
"""


@pytest.fixture(scope="module")
def comparison():
    env = {**os.environ, "PYTHONPATH": str(Path(harness.__file__).parent)}
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=env, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def test_only_the_planted_errors_differ(comparison):
    assert {difference for _, difference in comparison["differences"]} == {
        "a read by aten::i0 is not logged",
        "a write by aten::erfinv_ is not logged",
        "a read by aten::frac_ is not logged",
    }


@pytest.mark.parametrize(
    "route", ["plain", "backward", "autocast", "dispatch mode", "forward AD", "vmap", "grad", "TorchScript"]
)
def test_most_entries_run_by_each_route(comparison, route):
    assert comparison["counts"][route] >= 20
