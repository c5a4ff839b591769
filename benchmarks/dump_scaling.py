"""The CPU time to dump one iteration after 10,000 others, as a ratio to the time at the start."""

import tempfile
import time
from pathlib import Path

import numpy as np

from pytest_gpucheck.checks.numerics.watch.dump_writer import DumpWriter
from pytest_gpucheck.checks.numerics.watch.watchpoint import Reading


def seconds(writer: DumpWriter, iterations: range) -> float:
    start = time.process_time()
    for iteration in iterations:
        writer.write(Reading("param", "weight", 0, iteration), 0, 0, np.ones(4), "float64")
    return time.process_time() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        writer = DumpWriter(Path(folder), [], "test")
        spans = [range(50), range(50, 550), range(550, 10_000), range(10_000, 10_500)]
        _, early, _, late = (seconds(writer, span) for span in spans)
    print(f"late / early: {late / early:.2f}")
