"""Watchpoints on dumps: the scenarios of MindSpore's offline debugger, damaged files, and the command."""

import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from pytest_gpucheck import Dump
from pytest_gpucheck.checks.numerics.watch.dump_writer import DumpWriter
from pytest_gpucheck.checks.numerics.watch.watchpoint import Reading
from pytest_gpucheck.cli import main

CONV = "input:Default/network-WithLossCell/_backbone-AlexNet/conv1-Conv2d/Conv2D-op369"
UNIFORM = "input:Default/CudnnUniformReal-op391"
BIAS = "output:Default/network-WithLossCell/_backbone-AlexNet/fc3-Dense/Parameter[6]_11/fc2.bias"
BIASES = {
    2: [-5.016735, 12.509107, -4.3148934, 8.1415592, 0.21177532, 2.9952851],
    3: [0.29060817, -5.1009415, -2.8662325, 2.6036503, -0.51546101, 6.0798648],
}


def save(folder, iteration, name, values, dtype=np.float32, rank=0):
    path = folder / f"rank_{rank}" / "Test" / "0" / str(iteration) / f"{name}.npy"
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, np.asarray(values, dtype))
    return path


def list_iterations(folder, data):
    path = folder / "rank_0" / "execution_order" / "ms_global_execution_order_graph_0.csv"
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(data)


@pytest.fixture(params=["sync", "async"])
def folder(tmp_path, request):
    """The async mode has real task and stream numbers, and is named here as since MindSpore 2.4."""

    def add(iteration, node, timestamp, side, values):
        ids, dtype = ("0.0", "") if request.param == "sync" else (f"{40 + iteration}.7", ".float32")
        save(tmp_path, iteration, f"{node}.{ids}.{timestamp}.{side}.DefaultFormat{dtype}", values)

    add(2, "CudnnUniformReal.CudnnUniformReal-op391", 3, "input.0", [-32, -4096])
    add(2, "Conv2D.Conv2D-op369", 1, "input.1", [[1.9e-2, -2.0966e-02], [-1.6e-2, 1e-3]])
    for iteration, values in BIASES.items():
        add(iteration, "Parameter.fc2.bias", 2, "output.0", np.array(values) * 1e-6)
    add(0, "Cast.Cast-op4", 1, "output.0", np.zeros((1, 3, 3)))
    add(0, "Cast.Cast-op40", 1, "output.0", np.ones((1, 3, 3)))
    list_iterations(tmp_path, b"0\n2\n3\n")
    return tmp_path


def summary(hits):
    return [
        (hit.watchpoint_id, hit.name, hit.slot, hit.iteration, hit.actual, hit.error_code) for hit in hits
    ]


def test_two_watchpoints_hit_in_order_of_time_until_one_is_removed(folder):
    dump = Dump(folder)
    dump.add(UNIFORM, 6, param=10, id=2)
    dump.add(CONV, 6, param=0, id=1)
    second = (2, "CudnnUniformReal-op391", 0, 2, -4096.0, 0)
    assert summary(dump.check(2)) == [(1, "Conv2D-op369", 1, 2, -0.020966000854969025, 0), second]
    dump.remove(1)
    assert summary(dump.check(2)) == [second]
    assert dump.problems == []


def test_no_hit_once_the_only_watchpoint_is_removed(folder):
    dump = Dump(folder)
    watchpoint = dump.add(CONV, "min_lt", param=0)
    assert dump.check(2) == watchpoint.hits != []
    dump.remove(watchpoint.id)
    assert dump.check(2) == []


def test_threshold_below_every_element_does_not_hit(folder):
    dump = Dump(folder)
    dump.add(CONV, 6, param=-1000)
    assert dump.check(2) == []


def test_weight_change(folder):
    dump = Dump(folder)
    dump.add(BIAS, 18, abs_mean_update_ratio_gt=0, id=3)
    assert summary(dump.check(3)) == [(3, "fc2.bias", 0, 3, pytest.approx(1.0156775705209766, rel=1e-12), 0)]
    assert [hit.error_code for hit in dump.check(2)] == [4]  # It was not dumped in iteration 0.


def test_a_name_that_starts_another_is_not_confused_with_it(folder):
    dump = Dump(folder)
    dump.add([f"output:Default/_backbone-AlexNet/Cast-op{number}" for number in (4, 40)], 3, max_gt=0)
    assert summary(dump.check(0)) == [(1, "Cast-op40", 0, 0, 1.0, 0)]
    assert not dump.read("output:Cast-op4", 0).any()


@pytest.mark.parametrize("text", [b"\xef\xbb\xbf0\r\n1\r\n2", b'"0",\n"1",\n"2",\n'])
def test_previous_value_is_that_of_the_previous_iteration_that_ran(tmp_path, text):
    for iteration in (0, 2):
        save(tmp_path, iteration, "Parameter.w.0.0.1.output.0.DefaultFormat", [1])
    list_iterations(tmp_path, text)
    dump = Dump(tmp_path)
    dump.add("param:w", "not_changed")
    assert [(hit.iteration, hit.error_code) for hit in dump.check()] == [(2, 4)]


def test_memory_order_and_byte_order_do_not_matter(tmp_path):
    values = np.arange(6.0).reshape(2, 3)
    for iteration, array in enumerate([values, np.asfortranarray(values), values.astype(">f8")]):
        save(tmp_path, iteration, "Parameter.w.0.0.1.output.0.NCHW", array, array.dtype, rank=1)
    dump = Dump(tmp_path)
    dump.add("param:w", "not_changed")
    assert [(hit.iteration, hit.rank, hit.error_code) for hit in dump.check()] == [(1, 1, 0), (2, 1, 0)]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_damaged_files_are_named_and_the_rest_is_checked(tmp_path, capsys):
    def file(name, values=(1, 2), dtype=np.float32):
        return save(tmp_path, 0, f"Op.{name}.0.0.1.output.0.DefaultFormat", values, dtype)

    good, cut, headless, empty = map(file, ["good", "cut", "headless", "empty"])
    cut.write_bytes(cut.read_bytes()[:-1])
    headless.write_bytes(headless.read_bytes()[:20])
    empty.write_bytes(b"")
    pickled, text = file("pickled", [Trap(tmp_path / "unpickled")], object), file("text", ["a"], str)
    foreign, raw = good.with_name("notes.txt"), good.with_name("Conv2D.Conv2D-op1.2.7.1623124369613540")
    foreign.touch()
    raw.touch()

    assert main(["watch", str(tmp_path), "output:*", "max_gt", "param=1"]) == 1
    output = capsys.readouterr().out
    assert "output:good in iteration 0 hits max_gt: max = 2 > 1" in output
    problems = {
        cut: "truncated",
        headless: "not a .npy",
        empty: "not a .npy",
        pickled: "holds pickled",
        text: "holds <U1",
        foreign: "not named like",
        raw: "MindSpore's raw",
    }
    for path, problem in problems.items():
        assert f"not checked: {path}: {problem}" in output
    assert output.endswith("1 hit in 1 tensor, 7 files not checked\n")
    with pytest.raises(ValueError, match="pickled"):
        Dump(tmp_path).read("output:pickled", 0)
    assert not (tmp_path / "unpickled").exists()


def test_a_large_tensor_is_read_in_pieces(tmp_path):
    size = 1 << 24
    for iteration in (0, 1):
        path = save(tmp_path, iteration, "Parameter.w.0.0.1.output.0.DefaultFormat", [])
        np.lib.format.open_memmap(path, "w+", np.float32, (size,))[-1] = 1 + iteration
    dump = Dump(tmp_path)
    dump.add("param:w", "change_too_large", epsilon=0)
    tracemalloc.start()
    [hit] = dump.check()
    last = dump.read("param:w", 1)[-1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (hit.actual, last) == (1, 2)
    assert peak < size * 4 / 3


def test_a_dump_of_version_1_opens():
    dump = Dump(Path(__file__).with_name("dumps") / "version-1")
    dump.add("param:head.weight", "change_too_large", abs_mean_update_ratio_gt=0)
    assert [(hit.test, hit.iteration) for hit in dump.check()] == [
        ("test_dumped.py::test_training[a/b.c]", step) for step in (1, 2, 3)
    ]
    assert dump.read("input:backbone", 1)[0].tolist() == [0, 2]


@pytest.mark.parametrize(
    ("version", "arguments", "message"),
    [
        ('{"version": 2}', [CONV, "has_nan"], "has version 2"),
        ("{", [CONV, "has_nan"], "gpucheck-dump.json is damaged"),
        (None, [CONV, "is_overflow"], "use general_overflow"),
        (None, ["input:Conv2D-op36", "has_nan"], "The nearest names: input:Conv2D-op369"),
        (None, [CONV, "has_nan", "--iteration", "1"], "which has 0, 2, 3"),
        (None, [CONV, "has_nan", "--test", "Other"], "holds no dump of a test named 'Other'"),
    ],
)
def test_command_refuses(folder, capsys, version, arguments, message):
    if version:
        (folder / "gpucheck-dump.json").write_text(version)
    assert main(["watch", str(folder), *arguments]) == 2
    assert message in capsys.readouterr().err


def test_command_needs_no_torch():
    folder = Path(__file__).with_name("dumps") / "version-1"
    program = (
        "import sys; sys.modules['torch'] = None; from pytest_gpucheck.cli import main; sys.exit(main())"
    )
    command = [sys.executable, "-c", program, "watch", folder, "grad:*", "has_nan", "--iteration", "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "0 hits in 1 tensor\n")


def test_arguments_are_passed_over_constants_are_checked_and_other_folders_named(tmp_path):
    path = save(tmp_path, 3, "Parameter.weight.0.0.2.output.0.DefaultFormat", [])
    path.with_name("MatMul.MatMul-op1.json").write_text('{"transpose_a": "False"}')
    save(tmp_path, "constants", "Parameter.data-1.0.0.1.output.0.DefaultFormat", np.nan)
    other = save(tmp_path, "later", "Parameter.weight.0.0.3.output.0.DefaultFormat", [np.nan]).parent
    dump = Dump(tmp_path)
    dump.add("param:*", "has_nan")
    assert [(hit.name, hit.iteration) for hit in dump.check()] == [("data-1", 3)]
    assert dump.problems == [f"{other}: not named like a graph or an iteration"]


def test_command_prints_names_as_text(tmp_path, capsys):
    save(tmp_path, 0, "Op.%1B[2J%0A::error::.0.0.1.output.0.DefaultFormat", [1])
    assert main(["watch", str(tmp_path), "output:*", "max_gt", "param=0"]) == 1
    assert "\n  output:\\x1b[2J\\n::error:: in iteration 0 hits" in capsys.readouterr().out


def test_files_past_their_limits_are_not_read(folder, capsys):
    (order,) = folder.glob("rank_0/execution_order/*")
    os.truncate(order, 3 << 30)
    assert "larger than the limit of 64 MiB" in Dump(folder).problems[0]
    order.rename(folder / "gpucheck-dump.json")
    assert main(["watch", str(folder), CONV, "has_nan"]) == 2
    assert "larger than the limit of 1 MiB" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["x" * 300, "loop"], ids=["long", "loop"])
def test_command_refuses_what_is_no_folder(tmp_path, capsys, name):
    (tmp_path / "loop").symlink_to("loop")
    assert main(["watch", str(tmp_path / name), CONV, "has_nan"]) == 2
    assert "is not a folder" in capsys.readouterr().err


def test_tests_share_one_list_of_iterations(tmp_path):
    for test, iterations in (("short", range(3)), ("long", range(0, 121, 2)), ("late", [5])):
        writer = DumpWriter(tmp_path, [], test)
        for iteration in iterations:
            writer.write(Reading("param", "w", 0, iteration), 0, 0, np.ones(1), "float64")
    (order,) = tmp_path.glob("rank_0/execution_order/*")
    assert order.read_text().split() == list(map(str, range(121)))
