"""The wording of findings."""

from __future__ import annotations

from collections.abc import Callable

from pytest_gpucheck.api.findings import Evidence, Finding, Location
from pytest_gpucheck.checks.launches.fixing.fixes import CURRENT_STREAM
from pytest_gpucheck.checks.launches.flow.paths import Loss, Trail
from pytest_gpucheck.checks.launches.flow.streams import DefaultStream
from pytest_gpucheck.checks.launches.options import CHECK_NAMES
from pytest_gpucheck.checks.launches.reading.sites import Site
from pytest_gpucheck.checks.launches.reading.source import Token
from pytest_gpucheck.checks.launches.rules import DEFAULT_STREAM, UNCHECKED
from pytest_gpucheck.checks.launches.vocabulary import RUNTIME_LAUNCHES

Locate = Callable[[Token], Location]

_STEPS_SHOWN = 12
_ONLY_SETS_THE_ERROR = (
    "a launch that cannot start (an empty grid, too many threads) only sets the last error.\n"
)
_CONSEQUENCES = {
    "launch": "The next kernel then runs on unwritten data, and a later check blames it instead.",
    "cleared": "Clearing that error hides the failure, and the output stays unwritten.",
    "left": "The output then stays unwritten, and the error turns up in some unrelated call, or never.",
}
_EMPTY_GRID = "A launch with an empty grid, unnoticed so far, will then raise: skip it when there is no work."


def _subject(site: Site, location: Location) -> str:
    return f"{location} launches {f'`{site.kernel}`' if site.kernel else 'a kernel'}"


def _with_automation(advice: str, refusal: str) -> str:
    return f"{advice}\n" + (
        f"No automatic fix is safe: {refusal}." if refusal else "`gpucheck scan --fix` does this."
    )


def _path(trail: Trail, locate: Locate) -> list[Evidence]:
    """A paragraph for each line."""
    steps: list[Evidence] = []
    for step in trail:
        stack = (locate(step.token),)
        if steps and steps[-1].stack == stack:
            steps[-1] = Evidence(f"{steps[-1].title}, and {step.note}", stack)
        else:
            steps.append(Evidence(f"Then {step.note}" if step.follows else step.note.capitalize(), stack))
    if (left_out := len(steps) - _STEPS_SHOWN) > 1:
        steps[2 : 2 + left_out] = [Evidence(f"({left_out} steps are left out)")]
    return steps


def _near_miss(loss: Loss, locate: Locate) -> str:
    if not (name := loss.near_miss):
        return ""
    if name.text.endswith("Synchronize"):
        return f"\n{name.text} does not return the error of a launch that never started."
    return (
        f"\n`{name.text}` as defined at {locate(name)} can pass without using the last error.\n"
        f"To count it as a check in every build, list it in {CHECK_NAMES.key}."
    )


def unchecked_launch(site: Site, loss: Loss, check_macro: str, refusal: str, locate: Locate) -> Finding:
    """`check_macro` is empty where PyTorch's is out of reach."""
    location = locate(site.token)
    steps = _path(loss.trail, locate)
    end = steps[-1].stack[0] if steps else location
    place = f"line {end.line}" if end.path == location.path else str(end)
    if loss.cause == "dropped":
        outcome = f"drops the status that {site.api} returns"
        why = "the driver API sets no last error, so only the returned value tells that the launch failed."
        advice = f"test the value that {site.api} returns."
    else:
        outcome = {
            "launch": f"does not check it before the next launch, at {place}",
            "cleared": f"its status is cleared unread at {place}",
            "left": f"a path leaves at {place} without checking it",
        }[loss.cause]
        why = _ONLY_SETS_THE_ERROR + _CONSEQUENCES[loss.cause] + _near_miss(loss, locate)
        if check_macro:
            advice = f"add {check_macro}(); right after the launch."
        elif site.api in RUNTIME_LAUNCHES:
            advice = f"test or return the value of {site.api}."
        else:
            runtime = "hip" if site.api.startswith("hip") else "cuda"
            advice = f"test or return {runtime}GetLastError() right after the launch."
    fix = _with_automation(advice, refusal) + ("" if loss.cause == "dropped" else f"\n{_EMPTY_GRID}")
    evidence = (Evidence("The launch", (location,)), *steps)
    message = f"{_subject(site, location)}, and {outcome}"
    return Finding(UNCHECKED.name, message, location, evidence, why, fix, details={"fixable": not refusal})


def default_stream_launch(site: Site, stream: DefaultStream, refusal: str, locate: Locate) -> Finding:
    location = locate(site.token)
    title = "The launch" if stream.argument else "The launch, which names no stream"
    evidence = [Evidence(title, (location,))]
    if stream.origin:
        evidence.append(Evidence("Its stream is set here", (locate(stream.origin),)))
    return Finding(
        DEFAULT_STREAM.name,
        f"{_subject(site, location)} on the default stream, not on PyTorch's current one",
        location,
        tuple(evidence),
        "PyTorch's other streams do not wait for stream 0, and a CUDA graph does not capture it.\n"
        "Under torch.cuda.stream(...) the kernel races with the operators before and after it.",
        _with_automation(f"pass {CURRENT_STREAM} as the launch's stream.", refusal),
        details={"fixable": not refusal},
    )
