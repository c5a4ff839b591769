"""The guards check on real models, beside torch's own validator: verdicts, and CPU time.

    python benchmarks/guards.py [--backend=aot_eager] [--no-validator] [PART_OF_A_NAME ...]

Needs torchvision, timm and transformers. Each measurement runs in a fork of one warmed-up process,
so all start with the same caches. Prints a Markdown table, and exits with 1 if a target is missed.
"""

import argparse
import functools
import gc
import json
import logging
import multiprocessing
import os
import random
import resource
import signal
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
from guards_models import MODELS, Case, compile_case, export_case
from torch.fx.experimental import _config as shapes_config

from pytest_gpucheck.checks.guards.graphs import Graph
from pytest_gpucheck.checks.guards.obligation import Problem
from pytest_gpucheck.checks.guards.options import SECONDS, TOTAL_SECONDS
from pytest_gpucheck.checks.guards.proving.verdicts import Verdicts
from pytest_gpucheck.checks.guards.recording.recorder import Recorder

VALIDATOR_PATIENCE = 3  # It is stopped at this many times the plain CPU time,
LEAST_PATIENCE = 5  # and no sooner than after this many seconds.
Work = Callable[[], None]


class Row(NamedTuple):
    how: str
    verdict: str
    plain: float  # CPU seconds.
    recorded: float
    proved: float
    validator_verdict: str
    validated: float


def plain(work: Work) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def proved(problems: list[Problem]) -> tuple[set[str], float]:
    """The outcomes, and the CPU time of Z3's process."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    verdicts = Verdicts(None, SECONDS.default, TOTAL_SECONDS.default)
    outcomes = {verdicts.of(problem).outcome for problem in problems}
    verdicts.close()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return outcomes, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


@functools.cache
def start_up_seconds() -> float:
    """A run starts Z3's process once, so this is no model's cost."""
    return min(proved([Problem([], [], [], [])])[1] for _ in range(3))


def checked(work: Work) -> tuple[str, float, float]:
    """The verdict, the time with recording, and that with proving too."""
    graphs: list[Graph] = []
    complaints: list[str] = []
    recorder = Recorder(graphs.append, complaints.append)
    started = time.process_time()
    recorder.start()
    work()
    recorder.stop()
    sent = [json.dumps(graph.obligation.to_json()) for graph in graphs if graph.obligation]
    recorded = time.process_time() - started
    outcomes, solver = proved([Problem.from_json(json.loads(text)["problem"]) for text in sent])
    if complaints or not sent or any(graph.unchecked for graph in graphs):
        outcomes.add("undecided")
    worst = next(outcome for outcome in ("unsound", "undecided", "proved") if outcome in outcomes)
    return worst, recorded, time.process_time() - started + max(solver - start_up_seconds(), 0)


def validated(work: Work, patience: float) -> tuple[str, float]:
    from torch.fx.experimental import validator

    messages: list[str] = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(str(record.msg))
    validator.log.addHandler(handler)
    validator.log.propagate = False
    shapes_config.translation_validation = shapes_config.translation_validation_no_bisect = True
    shapes_config.translation_validation_timeout = int(1000 * SECONDS.default)
    signal.setitimer(signal.ITIMER_PROF, patience)
    started = time.process_time()
    try:
        work()
        verdict = "unknown" if any("could not validate" in message for message in messages) else "passed"
    except Exception as error:
        verdict = "alarm" if "translation validation failed" in str(error) else "crashed"
    return verdict, time.process_time() - started


def in_forks(*jobs: Callable[[], Any]) -> list[Any]:
    """Runs the jobs at once on one core, so that they meet the same load. None for one that was killed."""
    core = random.choice(list(os.sched_getaffinity(0)))

    def child(job: Callable[[], Any], connection: Connection) -> None:
        if len(jobs) > 1:
            os.sched_setaffinity(0, {core})
        connection.send(job())

    context, running, results = multiprocessing.get_context("fork"), [], []
    gc.freeze()  # Or a collection in a child would copy all of this process's memory.
    for job in jobs:
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=child, args=(job, sender))
        process.start()
        sender.close()
        running.append((process, receiver))
    for process, receiver in running:
        try:
            results.append(receiver.recv())
        except EOFError:
            results.append(None)
        process.join()
    return results


def measure(how: str, work: Work, with_validator: bool) -> Row:
    seconds, (verdict, recorded, proved) = in_forks(lambda: plain(work), lambda: checked(work))
    peer = "not run", 0.0
    if with_validator:
        patience = max(LEAST_PATIENCE, VALIDATOR_PATIENCE * seconds)
        peer = in_forks(lambda: validated(work, patience))[0] or ("stopped", patience)
    return Row(how, verdict, seconds, recorded, proved, *peer)


def warm_up(backend: str) -> None:
    class Small(torch.nn.Module):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return torch.nn.functional.linear(x, torch.ones(4, 4)).relu().flatten()

    case = Case(Small(), {"x": torch.randn(3, 4)}, (0,))
    checked(lambda: compile_case(case, backend))
    checked(lambda: export_case(case))


def summarize(rows: list[Row]) -> bool:
    decided = sum(row.verdict != "undecided" for row in rows)
    recording = statistics.median(row.recorded / row.plain for row in rows)
    in_all = sum(row.recorded for row in rows) / sum(row.plain for row in rows)
    both = statistics.median(row.proved / row.plain for row in rows)
    print(f"\ntorch {torch.__version__}: {decided} of {len(rows)} decided (target: 90%)")
    print(
        f"recording: {recording:.3f} times the plain time at the median, {in_all:.3f} in all (target: 1.05)"
    )
    for how in ("compile", "export"):
        alone = statistics.median(row.recorded / row.plain for row in rows if row.how == how)
        print(f"  {how}: {alone:.3f}")
    print(f"recording and proving: {both:.3f} at the median (target: 1.25)")
    print(f"starting Z3, once in a run: {start_up_seconds():.2f} s")
    if finished := [row for row in rows if row.validator_verdict in ("passed", "unknown", "stopped")]:
        peer = statistics.median(row.validated / row.plain for row in finished)
        passed = sum(row.validator_verdict == "passed" for row in rows)
        print(f"torch's validator: {passed} passed; {peer:.2f} at the median where it did not crash")
    return decided >= 0.9 * len(rows) and recording <= 1.05 and both <= 1.25


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", default=[""])
    parser.add_argument("--backend", default="aot_eager")
    parser.add_argument("--no-validator", action="store_true")
    options = parser.parse_args()
    os.environ["TORCHINDUCTOR_FORCE_DISABLE_CACHES"] = "1"
    torch.set_num_threads(1)  # A thread pool does not survive a fork.
    warnings.simplefilter("ignore")
    warm_up(options.backend)

    print("| Model | How | Plain, s | Verdict | Recording | With proof | Torch's validator | Its time |")
    print("| --- | --- | --- | --- | --- | --- | --- | --- |")
    rows: list[Row] = []
    for name in (n for n in MODELS if any(part in n for part in options.names)):
        case = MODELS[name]()
        works = {
            "compile": lambda case=case: compile_case(case, options.backend),
            "export": lambda case=case: export_case(case),
        }
        for how, work in works.items():
            rows.append(row := measure(how, work, not options.no_validator))
            peer = {"stopped": f"over {row.validated / row.plain:.1f}", "crashed": "", "not run": ""}
            print(
                f"| {name} | {how} | {row.plain:.1f} | {row.verdict} | {row.recorded / row.plain:.2f} | "
                f"{row.proved / row.plain:.2f} | {row.validator_verdict} | "
                f"{peer.get(row.validator_verdict, f'{row.validated / row.plain:.1f}')} |",
                flush=True,
            )
    return 0 if summarize(rows) else 1


if __name__ == "__main__":
    sys.exit(main())
