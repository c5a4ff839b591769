"""`gpucheck doctor`: each of Caffe2's invariants holds on a sound device, and fails on a broken one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import DEVICES, NULLCUDA

CLAIMS = [
    "memory can be allocated, written and read",
    "the current device follows set_device",
    "the pool reuses a freed block, on its own stream",
    "the current stream is stable",
    "the current stream survives a visit to another device",
    "new streams differ, from a pool of 32",
    "each device has its own streams",
    "each thread has its own current stream",
    "each thread has its own cuBLAS handle",
    "each device has its own cuBLAS handle",
    "the cuBLAS handle is bound to the current stream",
    "the device has its own random generator",
]


def run(*command, env=None):
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **(env or {})})
    print(done.stdout, done.stderr)
    return done


@pytest.fixture(scope="module", params=DEVICES)
def sound(request):
    doctor = (sys.executable, "-m", "pytest_gpucheck", "doctor")
    if request.param == "sim":
        return "sim", run(*doctor, "--device=sim")
    return "cuda", run("bash", NULLCUDA, *doctor, "--device=cuda")


@pytest.mark.parametrize("claim", CLAIMS)
def test_invariant_holds_on_each_device(sound, claim):
    device, done = sound
    outcome = "skipped" if device == "sim" and "is bound" in claim else "passed "
    assert all(f"{outcome} cuda:{index}: {claim}" in done.stdout for index in (0, 1))


def test_runtime_native_parts_and_z3_pass(sound):
    _, done = sound
    assert all(
        f"passed  {part}" in done.stdout
        for part in ("Z3", "there is a CUDA", "the tap", "the screen", "the listener")
    )
    assert done.returncode == 0


@pytest.fixture(scope="module")
def faulty():
    return run(sys.executable, Path(__file__).with_name("cases") / "faulty_doctor.py")


@pytest.mark.parametrize(
    ("fault", "claims"),
    [
        ("corrupt copy", [0]),
        ("set_device does nothing", [1]),
        ("no caching", [2]),
        ("set_stream does nothing", [2, 3, 4, 7]),
        ("one stream for all", [5, 6, 7]),
        ("threads start on a side stream", [7]),
        ("one handle for all", [8, 9]),
        ("a new handle each time", [8]),
        ("one generator for all", [11]),
    ],
)
def test_fault_is_found(faulty, fault, claims):
    failed = json.loads(faulty.stdout.splitlines()[0])
    assert failed[fault] == [f"cuda:0: {CLAIMS[index]}" for index in claims]


def test_failure_says_what_to_do(faulty):
    advice = "a freed 1 MiB block was not used again\n          What to do: Unset PYTORCH_ALLOC_CONF"
    assert f"FAILED  cuda:0: {CLAIMS[2]}\n          {advice}" in faulty.stdout
    assert faulty.returncode == 1


def test_missing_compiler_is_explained(tmp_path):
    environment = {"CXX": "no-such-compiler", "GPUCHECK_CACHE": str(tmp_path)}
    done = run(sys.executable, "-m", "pytest_gpucheck", "doctor", "--device=sim", env=environment)
    assert "needs a C++20 compiler, and CXX names 'no-such-compiler'" in done.stdout
    assert "passed  Z3" in done.stdout
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
