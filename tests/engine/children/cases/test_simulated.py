import multiprocessing
import os
import subprocess
import sys
import textwrap
import venv

import torch
import workers


def run(target):
    process = multiprocessing.get_context("fork").Process(target=target)
    process.start()
    process.join()
    assert process.exitcode <= 0


def python(*arguments, executable=sys.executable, **options):
    done = subprocess.run([executable, *arguments], capture_output=True, text=True, **options)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


def test_torchrun():
    options = [
        "--nproc-per-node=2",
        "--local-addr=127.0.0.1",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    ]
    command = [sys.executable, "-m", "torch.distributed.run", *options, workers.__file__, "race_on_rank_one"]
    subprocess.run(command, check=True)


def test_gap():
    run(workers.catch_a_gap)


def test_stopped_by_a_gap():
    run(workers.meet_a_gap)


def test_nan():
    run(workers.make_a_nan)


def test_clean_child_has_our_settings():
    command = [sys.executable, workers.__file__, "print_devices", "compile_dynamic"]
    assert subprocess.check_output(command, text=True).strip() == f"3 {64 << 20}"


def test_clean_child_without_torch(tmp_path):
    """It runs its own sitecustomize, and loads nothing of ours."""
    (tmp_path / "sitecustomize.py").write_text("OWN = True")
    probe = "import sys; print(sys.path, sorted(sys.modules))"
    plain = {
        name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "GPUCHECK_CHILDREN")
    }
    # `env` is not Python, so nothing is added to its environment.
    assert python("-c", probe) == python(sys.executable, "-c", probe, executable="/usr/bin/env", env=plain)
    own = {**os.environ, "PYTHONPATH": str(tmp_path)}
    assert python("-c", "import sys; print(sys.modules['sitecustomize'].OWN)", env=own) == "True"


def test_environment_without_the_plugin(tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    (tmp_path / "torch.py").write_text("print('imported')")
    assert python("-c", "import torch", executable=tmp_path / "other/bin/python", cwd=tmp_path) == "imported"


def test_clean_pytest_that_checks_itself(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\ngpucheck = true\ngpucheck_checks = races")
    source = f"""
        import runpy

        def test_inner():
            runpy.run_path({workers.__file__!r})["race"]()
    """
    (tmp_path / "test_inner.py").write_text(textwrap.dedent(source))
    done = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "1 test checked, 0 not checked, 1 error" in done.stdout


def test_clean_fork_before_the_parent_asks_for_a_gpu():
    assert torch.cuda.device_count()  # It asks NVML, which starts nothing.
    run(workers.no_race)


def test_fork_after_asking_for_a_gpu():
    assert torch.cuda.is_available()
    run(workers.no_race)


def test_clean_fork_that_leaves_the_gpu_alone():
    kept = torch.ones(4, device="cuda")
    assert len(
        list(torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork"))
    ) == len(kept)


def test_race_before_a_fork():
    workers.race()
    run(workers.no_race)
    assert torch.cuda.is_initialized()


def test_killed_after_the_parent_used_the_gpu():
    run(workers.die)


def test_isolated():
    subprocess.run([sys.executable, "-I", "-c", "if False: import torch"], check=True)


def test_launch_script():
    subprocess.run(["sh", "launch.sh", sys.executable], check=True)


def exit_in_the_middle_of_our_code():
    import signal

    from pytest_gpucheck.device.feed import feed

    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    workers.no_race()
    with feed.tap.drained():  # As when the signal comes while the events are analysed.
        feed.attempt(signal.raise_signal, signal.SIGTERM)


def test_exit_from_a_signal_handler():
    run(exit_in_the_middle_of_our_code)


def send_a_tensor():
    multiprocessing.reduction.ForkingPickler.dumps(torch.ones(2, device="cuda"))


def test_shared_tensor():
    run(send_a_tensor)
