"""A transformer training step on the simulator with race checking on, beside the CPU without the plugin.

python benchmarks/simulator_step.py [--rounds N]
Each side is a pytest process with one thread. They take turns, one test at a time, and each test's CPU
time includes its setup and teardown, so that deferred checking counts.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

STEPS = 4
TESTS = f"""
import os, pytest, torch
from torch import nn

DEVICE = os.environ["DEVICE"]
SIZES = {{"small": (128, 8, 64), "large": (512, 4, 128)}}  # Width, batch, sequence.

@pytest.fixture(scope="module", params=SIZES)
def step(request):
    width, batch, length = SIZES[request.param]
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True) for _ in range(2)]
    model, x = nn.Sequential(*layers).to(DEVICE), torch.randn(batch, length, width).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step():
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step

@pytest.mark.parametrize("round", range(int(os.environ["ROUNDS"]) + 1))
def test_step(step, round):
    for _ in range({STEPS}):
        assert step() > 0
"""
CONFTEST = """
import os, time, pytest

turn, times = open(int(os.environ["TURN"])), open(int(os.environ["TIMES"]), "w", buffering=1)

@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    turn.readline()
    start = time.process_time()
    yield
    print(item.callspec.params["step"], time.process_time() - start, file=times)
    return True
"""


class Side:
    def __init__(self, folder: str, rounds: int, device: str, *options: str) -> None:
        (turn, give_turn), (read_times, times) = os.pipe(), os.pipe()
        variables = {"DEVICE": device, "ROUNDS": rounds, "TURN": turn, "TIMES": times, "OMP_NUM_THREADS": 1}
        self.process = subprocess.Popen(
            [sys.executable, "-m", "pytest", "-pno:cacheprovider", *options],
            cwd=folder,
            env={**os.environ, **{name: str(value) for name, value in variables.items()}},
            pass_fds=(turn, times),
            stdout=subprocess.DEVNULL,
        )
        os.close(turn)
        os.close(times)
        self._turn, self._times = os.fdopen(give_turn, "w", buffering=1), os.fdopen(read_times)

    def run_one_test(self) -> tuple[str, float]:
        self._turn.write("\n")
        size, seconds = self._times.readline().split()
        return size, float(seconds) / STEPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_step.py").write_text(TESTS)
        Path(folder, "conftest.py").write_text(CONFTEST)
        plain = Side(folder, rounds, "cpu", "-pno:pytest_gpucheck.plugin")
        options = (
            "--gpucheck",
            "--gpucheck-device=sim",
            "--gpucheck-checks=races",
            "--gpucheck-json=report.json",
        )
        simulated = Side(folder, rounds, "cuda", *options)
        for _ in range(2):
            pairs = [(plain.run_one_test(), simulated.run_one_test()) for _ in range(rounds + 1)][1:]
            low, middle, high = statistics.quantiles(ours[1] / peer[1] for peer, ours in pairs)
            peer_ms, our_ms = (
                statistics.median(time for _, time in side) * 1e3 for side in zip(*pairs, strict=True)
            )
            print(
                f"{pairs[0][0][0]}: {peer_ms:.1f} ms on the CPU, {our_ms:.1f} ms simulated and checked, "
                f"{middle:.2f}x (quartiles {low:.2f} to {high:.2f})"
            )
        if plain.process.wait() or simulated.process.wait():
            sys.exit("A test failed.")
        if json.loads(Path(folder, "report.json").read_text())["unchecked"]:
            sys.exit("A test was not checked.")


if __name__ == "__main__":
    main()
