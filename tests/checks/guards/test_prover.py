"""The prover, its process and its cache, on plain data."""

import json
import signal
import subprocess
import sys

import pytest

from pytest_gpucheck.checks.guards import python_text
from pytest_gpucheck.checks.guards.obligation import Problem, Variable, Verdict
from pytest_gpucheck.checks.guards.proving import prover
from pytest_gpucheck.checks.guards.proving.budget import TOO_SLOW
from pytest_gpucheck.checks.guards.proving.process import ProverProcess
from pytest_gpucheck.checks.guards.proving.verdicts import RUN_TOO_SLOW, Verdicts
from pytest_gpucheck.checks.guards.terms import Table, Unsupported


def problem(guards, goals, steps=(), chosen=True, **traced):
    table = Table()
    inputs = {name: table.add("var", number) for number, name in enumerate(traced)}

    def read(texts):
        return [python_text.parse(text, table, inputs) for text in texts]

    premises = read([*(f"0 <= {name} <= 2147483648" for name in traced), *guards])
    variables = [Variable("int", value, chosen) for value in traced.values()]
    return Problem(variables, table.terms, premises, read(goals), [tuple(read(step)) for step in steps])


SOUND = problem(["n >= 8"], ["n // 2 // 4 >= 1"], n=9)
UNSOUND = problem(["n >= 4"], ["n > 2", "n != 700", "n != 5"], n=9)
# Whether 114 is a sum of three cubes is an open question.
HARD = problem([], ["a ** 3 + b ** 3 - c ** 3 != 114", "a ** 3 - b ** 3 - c ** 3 != 114"], a=2, b=2, c=2)


@pytest.mark.parametrize(
    ("guard", "goal"),
    [
        ("n % -5 == -2", "n % 5 == 3"),
        ("n // 3 > 3", "int(n / 3) > 3"),
        ("n % 8 == 5", "n & 7 == 5 and (n | 2) % 8 == 7"),
        ("n * 0.1 > 1.2", "0.1 * n > 1.2"),
        ("n * 7.5 > 9", "n * 1.5 * 5 > 9"),
        ("n > 4 and n * m > 0", "(n + 1) * m > n"),
        ("n >= 2 and m >= 2", "m * n * 32 % (n * 32) == 0 and m * n * 64 // (32 * n) == 2 * m"),
        ("m == 3 * n", "m % n == 0"),
        ("2 <= n <= 4096", "int(math.sqrt(n)) ** 2 <= n and n & (n + 1) != n - 2"),
    ],
)
def test_proved(guard, goal):
    assert prover.decide(problem([guard], [goal], n=13, m=39), 10) == Verdict("proved")


@pytest.mark.parametrize(
    ("guard", "goal", "smallest"),
    [
        ("n >= 2", "n % -5 != -2", 3),
        ("(n - 8) // 4 != 0 and n >= 5", "int((n - 8) / 4) != 0", 5),
        ("math.floor(n / 0.2) >= 50", "n // 0.2 >= 50", 10),
        ("n >= 2", "n & (n - 1) != 0 or n < 1000", 1024),
        ("n >= 2", "n < 1000000 or n % 7 != 3", 1_000_002),
    ],
)
def test_unsound_at_the_smallest_size(guard, goal, smallest):
    assert prover.decide(problem([guard], [goal], n=21), 10) == Verdict("unsound", 0, [smallest])


def test_earliest_goal_is_blamed_even_if_a_later_one_fails_sooner():
    assert prover.decide(UNSOUND, 10) == Verdict("unsound", 1, [700])


def test_wrong_step_of_torch_is_not_believed():
    wrong = problem(["n // -8 < -2"], ["n // 2 // -4 < -2"], [("n // 2 // -4", "n // -8")], n=30)
    assert prover.decide(wrong, 10) == Verdict("unsound", 0, [17])


def test_size_at_which_python_raises_is_no_counterexample():
    assert prover.decide(problem([], ["(n - 3) // (n - 3) == 1"], n=9), 10) == Verdict("proved")


def test_guards_that_reject_the_traced_input_prove_nothing():
    assert prover.decide(problem(["n > 5", "n < 3"], ["n == 0"], n=9), 10).reason == prover.VACUOUS


def test_model_that_python_refutes_is_not_reported():
    """Z3 knows too little of the sine to prove this, and its models are all wrong."""
    verdict = prover.decide(problem([], ["math.sin(n) != 0.5"], n=9), 10)
    assert verdict == Verdict("undecided", 0, reason=prover.OPEN)


def test_value_that_no_caller_chooses_is_no_counterexample():
    assert prover.decide(problem([], ["n != 5"], chosen=False, n=9), 10).outcome == "undecided"


def test_guard_with_an_unknown_call_is_unsupported():
    with pytest.raises(Unsupported, match="print"):
        problem(["print(n) > 2"], [], n=9)


@pytest.fixture
def process():
    process = ProverProcess()
    yield process
    process.close()


def test_hard_problem_costs_only_its_verdict(process):
    assert process.decide(HARD, 0.2, 60)[0] == Verdict("undecided", reason=TOO_SLOW)
    assert process.decide(SOUND, 10, 60) == (Verdict("proved"), True)


@pytest.mark.parametrize(
    ("blow", "reason"),
    [(signal.SIGSTOP, TOO_SLOW), (signal.SIGKILL, "undecided: the solver ended with status -9")],
)
def test_hang_or_crash_costs_only_one_verdict(process, blow, reason):
    assert process.decide(SOUND, 10, 60)[0].outcome == "proved"
    process.child.send_signal(blow)
    patience = 0.3 if blow == signal.SIGSTOP else 60
    assert process.decide(SOUND, 10, patience) == (Verdict("undecided", reason=reason), False)
    assert process.decide(UNSOUND, 10, 60)[0].outcome == "unsound"


def test_lack_of_memory_costs_only_one_verdict():
    process = ProverProcess(most_bytes=2**20)
    verdict, recurs = process.decide(HARD, 10, 120)
    assert (verdict.outcome, recurs, process.child) == ("undecided", False, None)


def run_with(stored, *problems, seconds=10, total_seconds=120):
    verdicts = Verdicts(stored, seconds, total_seconds)
    given = [verdicts.of(one) for one in problems]
    verdicts.close()
    return given, verdicts.solved, json.loads(json.dumps(verdicts.to_store()))


def test_equal_problems_are_proved_once_and_kept():
    again = Problem.from_json(json.loads(json.dumps(SOUND.to_json())))
    first, solved, stored = run_with(None, SOUND, UNSOUND, again)
    assert solved == 2
    assert run_with(stored, SOUND, UNSOUND, again)[:2] == (first, 0)
    assert run_with({**stored, "version": "another"}, SOUND)[1] == 1

    stored["verdicts"][UNSOUND.digest()][3] = [9]  # Python does not confirm this counterexample.
    stored["verdicts"][SOUND.digest()] = "damaged"
    assert run_with(stored, SOUND, UNSOUND)[:2] == (first[:2], 2)


def test_undecided_problem_is_tried_again_only_with_more_time():
    stored = run_with(None, HARD, seconds=0.05)[2]
    assert run_with(stored, HARD, seconds=0.05)[1] == 0
    assert run_with(stored, HARD, seconds=0.1)[1] == 1


def test_run_has_a_budget():
    given, _, stored = run_with(None, HARD, SOUND, total_seconds=0.01)
    assert [verdict.reason for verdict in given] == [RUN_TOO_SLOW] * 2
    assert stored["verdicts"] == {}


def test_prover_imports_neither_torch_nor_pytest():
    program = f"import sys, {prover.__name__}; print({{'torch', 'pytest'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
