"""Breaks torch in one way per invariant, and prints the claims that then fail on cuda:0, as JSON."""

import json
import threading
from unittest import mock

import torch

from pytest_gpucheck.cli import main
from pytest_gpucheck.commands.doctor import invariants, outcome_of
from pytest_gpucheck.device import simulator

simulator.install(2, 1 << 30)
torch.cuda.init()
cuda, empty, kept = torch.cuda, torch.empty, []
side, handles = cuda.Stream(), iter(range(1, 1000))
current_stream = cuda.current_stream


def never_freed(*sizes, **options):
    kept.append(empty(*sizes, **options))
    return kept[-1]


def only_in_the_main_thread(device=None):
    return current_stream(device) if threading.current_thread() is threading.main_thread() else side


FAULTS = {
    "corrupt copy": (torch.Tensor, "cpu", lambda tensor: torch.zeros(10)),
    "set_device does nothing": (cuda, "set_device", lambda device: None),
    "no caching": (torch, "empty", never_freed),
    "set_stream does nothing": (cuda, "set_stream", lambda stream: None),
    "one stream for all": (cuda.Stream, "__ne__", lambda self, other: False),
    "threads start on a side stream": (cuda, "current_stream", only_in_the_main_thread),
    "one handle for all": (cuda, "current_blas_handle", lambda: 1),
    "a new handle each time": (cuda, "current_blas_handle", lambda: next(handles)),
    "one generator for all": (cuda, "default_generators", (cuda.default_generators[0],) * 2),
}
failed = {}
for name, fault in FAULTS.items():
    with mock.patch.object(*fault):
        failed[name] = [probe.claim for probe in invariants.probes(0) if outcome_of(probe)[0] == "failed"]
print(json.dumps(failed))
with mock.patch.object(*FAULTS["no caching"]):
    raise SystemExit(main(["doctor"]))
