import sys
from importlib.metadata import entry_points
from pathlib import Path

import pytest
from harness import DEVICES, assert_as_labelled, labelled_tests, run_pytest
from projects import Project, named

from pytest_gpucheck.engine.children.isolated import Command
from pytest_gpucheck.engine.children.launching import VARIABLE, is_left_alone

CASES = Path(__file__).with_name("cases")
LINE = next(
    n for n, line in enumerate((CASES / "workers.py").read_text().splitlines(), 1) if "# The race" in line
)
LABELS = labelled_tests(CASES)
KILLED = "it was killed, or crashed, before its checks ended"
RACES = ("--gpucheck", "--gpucheck-checks=races")


@pytest.fixture(scope="module", params=DEVICES)
def ways(request):
    return run_pytest(CASES, "test_ways.py", *RACES, device=request.param)


@pytest.fixture(scope="module")
def simulated():
    settings = ["-ogpucheck_sim_devices=3", "-ogpucheck_sim_memory=64MiB"]
    checks = "--gpucheck-checks=races,guards,numerics"
    return run_pytest(
        CASES, "test_spawn.py", "test_simulated.py", "--gpucheck", checks, *settings, device="sim"
    )


def assert_race(outcome, test, ending):
    (finding,) = outcome.findings(f"::{test}")
    assert (finding["rule"], finding["path"], finding["line"]) == ("stream-race", "workers.py", LINE)
    assert (finding["related"]["path"], finding["related"]["line"]) == ("workers.py", LINE - 1)
    assert finding["message"].replace("ForkServer", "Fork").endswith(ending)
    assert outcome.outcomes[finding["nodeid"]] == "failed"


@pytest.mark.parametrize(
    ("test", "ending"),
    [
        ("test_fork", "in child ForkProcess"),
        ("test_forkserver", "in child ForkProcess"),
        ("test_one_rank_of_two", "in rank 1"),
        ("test_bare_fork", "in child python pytest"),
        ("test_grandchild", "in child grandchild"),
        ("test_pool", "in child ForkPoolWorker"),
        ("test_task_of_a_lasting_executor", "in child ForkProcess"),
        ("test_child_raises", "in child ForkProcess"),
        ("test_marked", "in child ForkProcess"),
        ("test_script_with_an_environment_of_its_own", "in child python workers.py"),
    ],
)
def test_a_childs_race_fails_the_test(ways, test, ending):
    if ways.outcomes[f"test_ways.py::{test}"] == "skipped" and test == "test_bare_fork":
        pytest.skip("only the simulated GPU works after a fork")
    assert_race(ways, test, ending)
    assert ways.unchecked(f"::{test}") == []


def assert_killed(outcome, test):
    (reason,) = outcome.unchecked(f"::{test}")
    assert reason.replace("ForkServer", "Fork") == f"child ForkProcess: {KILLED}"


def assert_clean_tests_are_clean(outcome, at_least):
    clean = [test for test in outcome.outcomes if "::test_clean" in test]
    assert len(clean) >= at_least
    for test in clean:
        assert (outcome.outcomes[test], outcome.findings(test), outcome.unchecked(test)) == (
            "passed",
            [],
            [],
        ), test


def test_helpers_and_pools_that_end_in_the_normal_course_are_clean(ways):
    assert_clean_tests_are_clean(ways, 7)


def test_a_killed_child_leaves_the_test_passed_but_not_checked(ways):
    assert ways.outcomes["test_ways.py::test_killed"] == "passed"
    assert_killed(ways, "test_killed")


def test_findings_survive_the_kill(ways):
    assert_race(ways, "test_killed_after_a_race", "in child ForkProcess")
    assert_killed(ways, "test_killed_after_a_race")


@pytest.mark.parametrize("test", [test for test in LABELS if test.startswith("test_spawn.py")])
def test_spawn(simulated, test):
    assert_as_labelled(simulated, test, LABELS[test])


def test_ranks_share_one_finding(simulated):
    (finding,) = simulated.findings("test_bug_in_a_spawned_child")
    assert finding["message"].endswith("in ranks 0 and 1") and finding["count"] == 1


def test_torchrun(simulated):
    assert_race(simulated, "test_torchrun", "in rank 1")
    assert simulated.unchecked("test_torchrun") == []


def test_other_children_behave_as_without_us(simulated):
    assert_clean_tests_are_clean(simulated, 3)


def test_a_gap_that_the_child_catches_counts(simulated):
    assert (
        "child ForkProcess: gpucheck's simulated GPU does not support TunableOp"
        in simulated.unchecked("test_gap")[0]
    )


def test_a_gap_that_stops_the_child_skips_the_test(simulated):
    assert simulated.outcomes["test_simulated.py::test_stopped_by_a_gap"] == "skipped"


def test_numerics_and_guards_work_in_children(simulated):
    assert [finding["rule"] for finding in simulated.findings("test_nan")] == ["nan"]
    assert "1 dynamic graph: 1 proved" in simulated.output


def test_a_child_that_lacks_the_plugin_runs_unchecked(simulated):
    assert simulated.outcomes["test_simulated.py::test_environment_without_the_plugin"] == "passed"
    assert "could not load gpucheck" in simulated.unchecked("test_environment_without_the_plugin")[0]


def test_a_fork_does_not_repeat_its_parents_findings(simulated):
    assert_race(simulated, "test_race_before_a_fork", "may still be writing")
    assert KILLED in str(simulated.unchecked("test_killed_after_the_parent_used_the_gpu"))


def test_a_fork_that_a_gpu_would_refuse_is_not_checked(simulated):
    for test in ("test_fork_after_asking_for_a_gpu", "test_race_before_a_fork"):
        (reason,) = simulated.unchecked(test)[:1]
        assert "a fork of a process that has started CUDA" in reason and "spawn" in reason
    assert simulated.outcomes["test_simulated.py::test_fork_after_asking_for_a_gpu"] == "passed"


def test_a_test_that_deletes_the_childrens_folder_is_not_checked(tmp_path):
    project = Project(tmp_path)
    project.write(
        "test_it.py",
        f"""
        import os, shutil

        def test_it():
            shutil.rmtree(os.environ["{VARIABLE}"])
        """,
    )
    run = project.pytest(*RACES, device="sim")
    assert named(run, "passed") == {"test_it"}
    assert "the results of child processes could not be read" in run.unchecked("::test_it")[0]


def test_under_xdist():
    outcome = run_pytest(CASES, "test_ways.py", *RACES, "-n1", "-k", "pool or killed", device="sim")
    assert_race(outcome, "test_pool", "in child ForkPoolWorker")
    assert_clean_tests_are_clean(outcome, 1)
    assert_killed(outcome, "test_killed")


def test_gpucheck_run_follows_children(pytester):
    pytester.makepyfile(
        script="import workers\nworkers.race_in_a_grandchild()", workers=(CASES / "workers.py").read_text()
    )
    result = pytester.run(
        sys.executable, "-m", "pytest_gpucheck", "run", "--device=sim", "--checks=races", "script.py"
    )
    assert result.ret == 1 and "in child grandchild" in result.stderr.str()


def test_an_isolated_child_that_uses_torch_is_not_checked(simulated):
    assert simulated.outcomes["test_simulated.py::test_isolated"] == "passed"
    assert "(Python was started with -I)" in simulated.unchecked("test_isolated")[0]


@pytest.mark.parametrize(
    ("command", "why"),
    [
        ([sys.executable, "-W", "ignore", "-uE", "workers.py"], "Python was started with -E"),
        (["python3.12", "-Im", "torch.distributed.run"], "Python was started with -I"),
        ("cd . && PYTHONPATH=src python workers.py", "its command replaces PYTHONPATH"),
        (["env", "PYTHONPATH=src", "torchrun", "missing.py"], "its command replaces PYTHONPATH"),
        (["env", "-i", "python", "workers.py"], "its command replaces PYTHONPATH"),
        (["sh", "launch.sh"], "its command replaces PYTHONPATH"),
        ("PYTHONPATH=src:$PYTHONPATH python workers.py", ""),
        (["python", "workers.py", "-I"], ""),
        (["python", "-m", "torch.distributed.run", "-E"], ""),
        (["python", "-Im", "pip", "install", "torch"], ""),
        (["g++", "-I", "include", "workers.py"], ""),
    ],
)
def test_commands_that_are_out_of_reach(command, why):
    assert Command(command, CASES).why_out_of_reach() == why


def test_a_forkserver_that_is_given_its_parents_arguments_is_still_checked():
    serve = "import sys; from multiprocessing.forkserver import main; main(7, 8, [], sys_argv=sys.argv[1:])"
    assert not is_left_alone(["python", "-c", serve, "pytest", "--gpucheck"])
    assert is_left_alone(["python", "-m", "pytest", "--gpucheck"])


def test_the_child_of_a_launch_script_is_reached_through_torchs_entry_point(simulated):
    if "gpucheck" in entry_points(group="torch.backends").names:
        assert_race(simulated, "test_launch_script", "in child python workers.py")
        assert simulated.unchecked("test_launch_script") == []
    else:  # The package was installed before it had one.
        assert "replaces PYTHONPATH" in simulated.unchecked("test_launch_script")[0]


def test_a_child_can_exit_from_a_signal_handler_that_interrupts_us(simulated):
    assert simulated.outcomes["test_simulated.py::test_exit_from_a_signal_handler"] == "passed"
    assert KILLED in str(simulated.unchecked("test_exit_from_a_signal_handler"))


def test_a_tensor_that_two_processes_share_is_not_checked(simulated):
    assert "shares a CUDA tensor" in str(simulated.unchecked("test_shared_tensor"))
