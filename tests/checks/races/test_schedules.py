"""Seeded random programs: every schedule is legal, and a witness misses no wrong value."""

import json
import random
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest
from harness import run_pytest

LARGE, SMALL = 60, 120

# The test runs the program in its own order, and then with each line, and some sets of lines, held back.
DRIVER = """\
import json, random, pytest, torch
import programs
from pytest_gpucheck.device import simulation
from pytest_gpucheck.device.feed import feed

def values_of(program, lines):
    torch.manual_seed(0)
    hold = simulation.hold(feed.tap, lambda site: next(feed.tap.frames(site), (0, 0))[1] in lines)
    try:
        return repr(program())
    finally:
        hold.close()
        assert not hold.fault, hold.fault

@pytest.mark.parametrize("seed", range(%d))
def test_large(seed):
    program = getattr(programs, f"program_{seed}")
    lines = sorted({line for _, _, line in program.__code__.co_lines() if line})
    chooser = random.Random(seed)
    sets = [[line] for line in chooser.sample(lines, 5)] + [chooser.sample(lines, 9), lines]
    torch.manual_seed(0)
    expected = repr(program())
    changed = any(values_of(program, held) != expected for held in sets)
    with open("changed", "a") as file:
        print(json.dumps([seed, changed]), file=file)
"""
HOLD_EVERYTHING = """\
import pytest

@pytest.fixture(autouse=True)
def hold_everything():
    from pytest_gpucheck.device import feed, simulation

    hold = simulation.hold(feed.feed.tap, lambda site: True)
    yield
    hold.close()
    assert not hold.fault
"""
START = [
    "s = [torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()]",
    "a, b, c = [torch.full((4,), float(n), device='cuda') for n in (0, 1, 1)]",
    "h, seen = torch.zeros(4, pin_memory=True), []",
    "torch.cuda.synchronize()",
]
OPERATORS = [
    "{x}.add_({y})",
    "{x}[:2].mul_({y}[2:] + 1)",
    "{x}[::2].fill_({n})",
    "{x}.normal_()",
    "{x} = {y} * {n} + 1",
    "{x} = torch.sort({y}, descending=True).values + torch.rand_like({y})",
    "{x} = {y}[torch.argsort({y}.nan_to_num())]",
    "torch.cumsum({y}.clone(), 0, out={x})",
    "{x} = torch.add({y}, torch.tensor({n}), out=torch.empty(0, device='cuda'))",
    "{x} = torch.autograd.grad((w := {y}.detach().requires_grad_()).sin().sum(), w)[0]; del w",
    "{x}.copy_(t := torch.full((4,), {n}.0), non_blocking=True); t.zero_()",
    "{x}.copy_(h, non_blocking=True)",
    "h.copy_({y}, non_blocking=True)",
    "{x} = ({y}.to('cuda:1', non_blocking=True) + 1).to('cuda:0', non_blocking=True)",
    "seen.append({y}.sum().item())",
]


def large_program(seed):
    """It waits for whatever has used its tensors, except that an odd seed forgets to now and then."""
    chooser = random.Random(seed)
    lines, users = list(START), {name: set() for name in "abch"}

    def is_careful():
        return seed % 2 == 0 or chooser.random() > 0.25

    for n in range(2, 16):
        stream, (x, y) = chooser.randrange(3), chooser.sample("abc", 2)
        if chooser.random() < 0.15:
            lines += [f"s[{other}].synchronize()" for other in sorted(users["h"]) if is_careful()]
            lines.append(chooser.choice(["seen.append(h.tolist())", f"h.fill_({n})"]))
            continue
        operator = chooser.choice(OPERATORS)
        used = (
            [x] * ("{x}" in operator)
            + [y] * ("{y}" in operator)
            + ["h"] * (".copy_(h" in operator or "h." in operator[:2])
        )
        for other in sorted({other for name in used for other in users[name]} - {stream}):
            waits = [
                f"s[{stream}].wait_stream(s[{other}])",
                f"s[{stream}].wait_event(s[{other}].record_event())",
                f"s[{other}].record_event().synchronize()",
                f"while not s[{other}].query(): pass",
            ]
            lines += chooser.choices(waits, [6, 6, 1, 1]) * is_careful()
        lines += [f"{name}.record_stream(s[{stream}])" for name in used if name != "h" and is_careful()]
        lines.append(f"with torch.cuda.stream(s[{stream}]): " + operator.format(x=x, y=y, n=n))
        for name in used:
            users[name].add(stream)
    return [*lines, "torch.cuda.synchronize()", "return seen, [one.tolist() for one in (a, b, c, h)]"]


@dataclass(frozen=True)
class Step:
    """On tensors whose elements are all alike. Stream 3 is the host."""

    stream: int
    kind: str
    target: str = ""
    source: str = ""
    number: int = 0

    def code(self):
        if self.kind == "wait":
            return f"s[{self.stream}].wait_stream(s[{self.number}])"
        text = {
            "fill": f"{self.target}.fill_({self.number})",
            "copy": f"{self.target}.copy_({self.source}, non_blocking=True)",
            "mul": f"{self.target}.mul_({self.source})",
            "read": f"{self.source}.sum()",
        }[self.kind]
        return text if self.stream == 3 else f"with torch.cuda.stream(s[{self.stream}]): {text}"

    def run(self, memory):
        """Returns what it reads."""
        seen = memory.get(self.source), memory[self.target] if self.kind == "mul" else None
        if self.target:
            memory[self.target] = {
                "fill": self.number,
                "copy": seen[0],
                "mul": seen[1] and seen[0] * seen[1],
            }[self.kind]
        return seen

    def conflicts(self, other):
        pairs = ((self, other), (other, self))
        return any(one.target and one.target in (two.target, two.source) for one, two in pairs)


def small_program(seed):
    chooser, steps = random.Random(seed), []
    for _ in range(4):
        stream, (x, y), n = chooser.randrange(3), chooser.sample("abc", 2), chooser.randrange(2)
        kinds = [
            *[Step(stream, "fill", x, number=n)] * 2,
            Step(stream, "copy", x, y),
            Step(stream, "copy", *chooser.sample([x, "h"], 2)),
            Step(stream, "mul", x, y),
            Step(stream, "read", source=y),
            Step(stream, "wait", number=(stream + 1 + n) % 3),
            chooser.choice([Step(3, "fill", "h", number=n), Step(3, "read", source="h")]),
        ]
        steps.append(chooser.choice(kinds))
    return steps


def schedules(steps, done=()):
    """Every order that CUDA allows."""

    def must_follow(later, earlier):
        is_awaited = later.kind == "wait" and earlier.stream == later.number
        return earlier.stream in (later.stream, 3) or is_awaited

    if len(done) == len(steps):
        yield done
    for index, step in enumerate(steps):
        if index not in done and all(n in done for n in range(index) if must_follow(step, steps[n])):
            yield from schedules(steps, (*done, index))


def swapping_changes_a_value(steps, pair):
    """In some schedule in which these two, and no other accesses that conflict, change places."""

    def values(order):
        memory = {"a": 0, "b": 1, "c": 1, "h": 0}
        return {index: steps[index].run(memory) for index in order}, memory

    def swapped(order):
        pairs = ((late, early) for at, early in enumerate(order) for late in order[at + 1 :])
        return {(one, two) for one, two in pairs if one < two and steps[one].conflicts(steps[two])}

    expected = values(range(len(steps)))
    return any(values(order) != expected for order in schedules(steps) if swapped(order) == {pair})


def source_of(functions):
    return "import torch\n" + "".join(
        f"def {name}():\n" + "".join(f"    {line}\n" for line in lines) for name, lines in functions.items()
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("schedules")


def test_only_a_program_with_a_finding_changes_with_the_schedule(folder):
    (folder / "programs.py").write_text(source_of({f"program_{n}": large_program(n) for n in range(LARGE)}))
    (folder / "test_large.py").write_text(DRIVER % LARGE)
    outcome = run_pytest(
        folder,
        "test_large.py",
        "--gpucheck",
        "--gpucheck-checks=races",
        "-ogpucheck_severity=races=warning",
        device="sim",
    )
    assert Counter(outcome.outcomes.values()) == {"passed": LARGE} and outcome.unchecked() == []
    changed = {seed for seed, did in map(json.loads, (folder / "changed").read_text().splitlines()) if did}
    racy = {seed for seed in range(LARGE) if outcome.findings(f"[{seed}]")}
    assert changed <= racy
    assert len(changed) > LARGE // 10 and len(racy) <= LARGE // 2


def test_clean_programs_pass_with_all_their_work_held_back(folder):
    (folder / "hold_everything.py").write_text(HOLD_EVERYTHING)
    tests = Path(__file__).parents[2]
    files = ["checks/races/cases/core/test_two_devices.py", "device/simulator/cases/test_graphs.py"]
    for path in (*files, "device/distributed/cases/test_one_rank.py"):
        shutil.copy(tests / path, folder / f"clean_{Path(path).name}")
    names = sorted(path.name for path in folder.glob("clean_*"))
    options = ["--gpucheck", "--gpucheck-checks=races", "-phold_everything", "-k", "not test_bug"]
    outcome = run_pytest(folder, *names, *options, "-ogpucheck_severity=races=warning", device="sim")
    assert outcome.exit_code == 0 and len(outcome.outcomes) > 30


def test_no_effect_means_that_no_schedule_of_the_pair_changes_a_value(folder):
    programs = {f"test_{seed}": small_program(seed) for seed in range(SMALL)}
    bodies = {name: [*START, *map(Step.code, steps), START[-1]] for name, steps in programs.items()}
    (folder / "test_small.py").write_text(source_of(bodies))
    outcome = run_pytest(
        folder, "test_small.py", "--gpucheck-confirm", "--gpucheck-checks=races", "--tb=no", device="sim"
    )
    results = Counter()
    for finding in outcome.findings():
        name = finding["nodeid"].partition("::")[2]
        first = 3 + int(name[5:]) * (len(bodies[name]) + 1) + len(START)
        pair = finding["related"]["line"] - first, finding["line"] - first
        result, does_change = finding["witness"]["result"], swapping_changes_a_value(programs[name], pair)
        assert result == "value-differs" or (result == "no-effect" and not does_change), (
            name,
            finding["witness"],
        )
        results[result, does_change] += 1
    assert results["no-effect", False] > 5 and results["value-differs", True] > 20
