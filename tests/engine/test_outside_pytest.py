"""`gpucheck run` and the context manager."""

import json

import pytest
from projects import Project

RACE = """
import torch

def race():
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        ones = torch.ones(8, device="cuda")
    return ones.sum().item()
"""
TRAIN = """
import os, sys, threading, time
from work import race

if __name__ == "__main__":
    print("arguments", sys.argv[1:])
    os.chdir("/")
    threading.Thread(target=lambda: (time.sleep(0.2), print("total", race()))).start()
"""
NO_TORCH = ("run", "--checks=launches")


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    project.write("work.py", RACE)
    return project


def test_script_with_a_race_fails_until_it_is_in_the_baseline(project):
    project.write("train.py", TRAIN)
    done = project.gpucheck("run", "--device=sim", "--json", "report.json", "train.py", "--json", "-h")
    assert (done.returncode, done.stdout) == (1, "arguments ['--json', '-h']\ntotal 8.0\n")
    assert (
        "7 | return ones.sum().item()" in done.stderr
        and "1 script checked, 0 not checked, 1 error" in done.stderr
    )
    assert [(f["rule"], f["nodeid"]) for f in project.read_json("report.json")["findings"]] == [
        ("stream-race", "train.py")
    ]
    assert project.gpucheck("merge", "report.json", "--update-baseline=known.json").returncode == 0
    project.configure("gpucheck_baseline = known.json\ngpucheck_device = sim")
    done = project.gpucheck("run", "-m", "train")
    assert done.returncode == 0 and "0 errors, 1 silenced" in done.stderr


@pytest.mark.parametrize(
    ("code", "status", "printed"),
    [
        ("import sys; sys.exit(3)", 3, ""),
        ("import sys; sys.exit('no data')", 1, "no data\n"),
        ("raise KeyboardInterrupt", 130, "KeyboardInterrupt\n"),
        ("1 / 0", 1, 'Traceback (most recent call last):\n  File "{folder}/train.py", line 1'),
        ("import sys; sys.stdout.close()", 0, ""),
        ("import os; os._exit(0)", 0, ""),
        ("import os, time; os.kill(os.getpid(), 15); time.sleep(600)", 143, ""),
        ("import os\nif os.fork(): os.wait()", 0, ""),
    ],
)
def test_script_ends_as_it_would_alone_and_gets_one_report(project, code, status, printed):
    project.write("train.py", code)
    done = project.gpucheck(*NO_TORCH, "train.py")
    assert done.returncode == status and printed.format(folder=project.folder) in done.stderr
    assert done.stderr.count("= gpucheck =") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name the script"),
        (["python", "work.py"], "there is no script python. Leave out the interpreter."),
        (["--checks=race", "work.py"], "unknown check 'race'. Did you mean 'races'?"),
        (["-o", "gpucheck_sevrity=all=off", "work.py"], "Did you mean 'severity'?"),
        (["-o", "severity=stream_race=off", "work.py"], "Did you mean 'stream-race'?"),
        (["--baseline=work.py", "work.py"], "work.py is not valid JSON"),
        (["--json=work.py", "work.py"], "the report would overwrite it"),
    ],
)
def test_mistake_gets_one_message(project, arguments, message):
    done = project.gpucheck(*NO_TORCH, *arguments)
    assert done.returncode == 2 and message in done.stderr and len(done.stderr.splitlines()) == 1


BLOCKS = """
import json
from pytest_gpucheck import CannotStart, ChecksFailed, checking
from work import race

seen = {}
try:
    with checking(device="sim"):
        race()
except ChecksFailed as error:
    seen["raises"] = "work.py:7" in str(error) and error.report.findings[0].rule == "stream-race"

race()  # Outside any block.
with checking(device="sim") as report:
    pass
seen["clean"] = report.findings + report.unchecked

with checking(device="sim", fail=False) as report:
    with checking() as inner:
        race()
seen["collects"] = [(f.rule, f.location.line, f.nodeid) for f in report.findings], len(inner.unchecked)

with checking(device="sim", severity="races = warning") as report:
    race()
seen["warns"] = [f.severity for f in report.findings]

try:
    with checking(device="sim") as report:
        race() / 0
except ZeroDivisionError:
    seen["own error"] = len(report.findings), report.unchecked[0].reason

try:
    with checking(devise="sim"):
        pass
except CannotStart as error:
    seen["misspelt"] = "Did you mean 'device'?" in str(error)
print(json.dumps(seen))
"""


def test_context_manager(project):
    done = project.python(project.write("blocks.py", BLOCKS))
    assert json.loads(done.stdout) == {
        "raises": True,
        "clean": [],
        "collects": [[["stream-race", 7, "blocks.py::<module>"]], 1],
        "warns": ["warning"],
        "own error": [1, "it stopped before its end"],
        "misspelt": True,
    }
    assert done.stderr.count("7 | return ones.sum().item()") == 3


LATE = """
import atexit, multiprocessing, pathlib, pickle

class Config: pass

@atexit.register  # Before torch is imported.
def save():
    pathlib.Path("checkpoint").write_bytes(pickle.dumps(Config()))
    race()

from pytest_gpucheck import checking
with checking() as report:
    import torch
    from work import race
assert "already running" in report.unchecked[0].reason

ours, theirs = multiprocessing.Pipe()
ours.send("A message does not end the watchpoints.")
torch.nn.ReLU()(torch.ones(2))
"""


def test_script_is_checked_to_its_very_end(project):
    project.write("train.py", LATE)
    options = ("--device=sim", "--checks=+numerics", "-owatch=output:* max_gt param=0", "--json=report.json")
    assert project.gpucheck("run", *options, "train.py").returncode == 1
    report = project.read_json("report.json")
    assert [(f["rule"], f["path"]) for f in report["findings"]] == [
        ("watchpoint", "train.py"),
        ("stream-race", "work.py"),
    ]
    assert report["findings"][1]["message"].endswith("may still be writing") and report["unchecked"] == []
    assert (project.folder / "checkpoint").exists()


def test_a_signal_reaches_the_script(project):
    project.write(
        "train.py",
        """
        import os, signal, sys, time

        signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(600)
        """,
    )
    assert project.gpucheck(*NO_TORCH, "train.py").returncode == 7


@pytest.mark.parametrize(
    ("option", "said"),
    [
        ("--checks=context", "the context check runs only under pytest"),
        ("--checks=-all", "no check is selected"),
    ],
)
def test_strict_run_does_not_pass_having_checked_nothing(project, option, said):
    project.write("train.py", "pass")
    done = project.gpucheck("run", "--strict", "--device=none", option, "train.py")
    assert done.returncode == 1 and said in done.stderr


def test_block_is_checked_between_marked_tests(project):
    project.write(
        "test_blocks.py",
        """
        import pytest
        from pytest_gpucheck import checking
        from work import race

        @pytest.mark.no_race
        def test_marked(): pass

        def test_block():
            with checking(fail=False, device="sim") as report:
                race()
            assert [finding.rule for finding in report.findings] == ["stream-race"]

        @pytest.mark.no_race
        def test_marked_again(): pass
        """,
    )
    assert list(project.pytest().outcomes.values()) == ["passed"] * 3
