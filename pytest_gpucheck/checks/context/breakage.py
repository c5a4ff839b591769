"""The findings for a test after which CUDA no longer works."""

from __future__ import annotations

from pytest_gpucheck.api.findings import Evidence, Finding, Location

_CONSEQUENCE = "The later tests of this process that use CUDA are skipped."


def sticky_error(text: str, raised_at: tuple[Location, ...], test: Location, culprit: str) -> Finding:
    """`culprit`: who did it, if it happened before the test."""
    location = raised_at[0] if raised_at else test
    when = f"{culprit}, before the first test," if culprit else f"the test at {location}"
    return Finding(
        "sticky-error",
        f"{when} leaves the CUDA context unusable: {text}",
        location,
        (Evidence("The error was first raised at", raised_at),) if raised_at else (),
        "after a device-side assert or an illegal address, every CUDA call of the process fails,\n"
        f"even if the exception is caught. {_CONSEQUENCE}",
        "Find the kernel with CUDA_LAUNCH_BLOCKING=1, or run the test on the CPU; an index or a class label\n"
        "out of range is the usual cause. A test that means to provoke the error must do so in a subprocess.",
    )


def capture_leak(began_at: tuple[Location, ...], test: Location) -> Finding:
    location = began_at[0] if began_at else test
    return Finding(
        "capture-leak",
        f"the graph capture that begins at {location} is still open after the test",
        location,
        (Evidence("The capture began at", began_at),) if began_at else (),
        "until it ends, work on its stream is recorded and not run, and synchronising is an error.\n"
        f"gpucheck has ended it, but torch's allocator and generators may not recover. {_CONSEQUENCE}",
        "Capture inside `with torch.cuda.graph(graph):`, or call capture_end() in a finally block.",
    )
