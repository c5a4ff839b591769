"""The state of the random number generators that a program gets without making one."""

from __future__ import annotations

import json
import random
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pytest_gpucheck.device.unobserved import unobserved


@dataclass(frozen=True)
class Randomness:
    python: Any
    numpy: Any
    cpu: Any
    gpus: list[Any] | None  # None before CUDA is initialised, which asking would change.
    seeds_to_come: list[Any]  # What torch will call when it is.

    @classmethod
    def now(cls) -> Randomness:
        cuda: Any = sys.modules["torch.cuda"]
        with unobserved(), torch._C._DisableTorchDispatch():
            gpus = [one.get_state() for one in cuda.default_generators] if cuda.is_initialized() else None
            seeds = [] if gpus else [call[0] for call in cuda._lazy_seed_tracker.get_calls() if call]
            return cls(random.getstate(), np.random.get_state(), torch.get_rng_state(), gpus, seeds)

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        with unobserved(), torch._C._DisableTorchDispatch():
            torch.set_rng_state(self.cpu)
            if not torch.cuda.is_initialized():
                return
            for number, generator in enumerate(torch.cuda.default_generators):
                unused = torch.Generator(generator.device).get_state()
                generator.set_state(self.gpus[number] if self.gpus else unused)
            for seed in self.seeds_to_come:
                seed()


def same_in_each_run(path: Path) -> None:
    """For a script that has just imported torch, and so has not yet touched a GPU."""
    if not path.exists():
        _, keys, *rest = np.random.get_state()
        path.write_text(json.dumps([random.getstate(), [list(map(int, keys)), *rest], torch.initial_seed()]))
        return
    (version, state, gauss), (keys, position, has_gauss, spare), seed = json.loads(path.read_text())
    random.setstate((version, tuple(state), gauss))
    np.random.set_state(("MT19937", keys, position, has_gauss, spare))
    torch.default_generator.manual_seed(seed)
