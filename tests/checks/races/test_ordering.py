"""What orders two accesses and what does not, on invented events."""

import pytest
from race_programs import WHOLE, Program

from pytest_gpucheck.checks.races import detector
from pytest_gpucheck.device.events import READ, WRITE


@pytest.fixture
def program():
    return Program()


def test_operator_without_tensors_is_clean(program):
    program.write(1)
    program.run(2)
    assert program.races() == set()


def test_two_reads_are_clean(program):
    program.read(1), program.read(2)
    assert program.races() == set()


def test_write_after_an_unordered_read(program):
    assert {(program.read(1), program.write(2))} == program.races()


def test_record_then_wait_orders(program):
    program.write(1), program.record(1), program.wait(2), program.write(2)
    assert program.races() == set()


def test_chain_of_ten_waits_orders(program):
    program.write(1)
    for stream in range(1, 11):
        program.wait_stream(stream + 1, stream)
    program.write(11)
    assert program.races() == set()


def test_one_event_serves_many_streams(program):
    program.write(1), program.record(1)
    for stream in range(2, 6):
        program.wait(stream), program.read(stream)
    assert program.races() == set()


def test_each_reader_races_with_the_last_write(program):
    program.write(1)
    last = program.write(1)
    assert {(last, program.read(stream)) for stream in (2, 3, 4)} == program.races()


def test_write_by_one_of_two_sibling_readers(program):
    program.write(1), program.wait_stream(2, 1), program.wait_stream(3, 1)
    sibling = program.read(2)
    program.read(3)
    assert {(sibling, program.write(3))} == program.races()


@pytest.mark.parametrize("missed", [None, 2, 7, 11])
def test_write_must_follow_all_ten_readers(program, missed):
    reads = {stream: program.read(stream) for stream in range(2, 12)}
    for stream in reads.keys() - {missed}:
        program.wait_stream(1, stream)
    write = program.write(1)
    assert program.races() == ({(reads[missed], write)} if missed else set())


def test_crossed_waits_keep_the_later_of_each_position(program):
    program.write(1, block=1), program.write(2, block=2)
    program.record(1, event=1), program.record(2, event=2)
    program.write(1, block=3), program.write(2, block=4)
    program.wait(1, event=2), program.wait(2, event=1)
    program.wait_stream(3, 1), program.wait_stream(3, 2)
    for block in (1, 2, 3, 4):
        program.write(3, block)
    assert program.races() == set()


def test_device_synchronize_orders_old_and_new_streams(program):
    program.write(1, block=1), program.write(2, block=2), program.synchronize()
    program.write(2, block=1), program.write(9, block=2)
    assert program.races() == set()


def test_device_synchronize_covers_what_its_streams_waited_for():
    program = Program(devices=(0, 1, 1, 0))
    program.write(2, block=1)
    other = program.write(3, block=2)
    program.wait_stream(1, 2), program.synchronize(0), program.write(4, block=1)
    assert {(other, program.write(4, block=2))} == program.races()


def test_work_after_the_record_is_not_covered(program):
    program.record(1)
    write = program.write(1)
    program.wait(2)
    assert {(write, program.read(2))} == program.races()


@pytest.mark.parametrize("wait", [Program.synchronize, lambda program: program.synchronize_stream(1)])
def test_work_after_the_synchronize_is_not_covered(program, wait):
    program.write(1), wait(program)
    assert {(program.write(1), program.read(2))} == program.races()


def test_synchronizing_another_stream_does_not_help(program):
    write = program.write(1)
    program.synchronize_stream(2)
    assert {(write, program.read(3))} == program.races()


@pytest.mark.parametrize(
    "spoil",
    [Program.delete, lambda p: (p.delete(), p.record(3)), lambda p: p.record(3)],
    ids=["deleted", "anew", "moved"],
)
def test_event_that_lost_its_record_orders_nothing(program, spoil):
    write = program.write(1)
    program.record(1), spoil(program), program.wait(2)
    assert {(write, program.read(2))} == program.races()


def test_one_operator_conflicts_on_ten_tensors(program):
    writes = [program.write(1, block) for block in range(10)]
    read = program.run(2, *((READ, block, WHOLE) for block in range(10)))
    assert program.races() == {(write, read) for write in writes}


def test_unknown_and_repeated_handles_are_no_error(program):
    program.wait(1, event=7), program.synchronize_event(8), program.delete(9), program.delete(9)
    program.free(1, block=5), program.allocate(1, block=6), program.allocate(1, block=6)
    assert {(program.write(1, block=6), program.read(2, block=6))} == program.races()


def test_one_cause_in_a_loop_is_one_race_with_a_count(program):
    for block in range(500):
        program.run(1, (WRITE, block, WHOLE)), program.read(2, block)
    program.rows = [row._replace(site=row.stream) for row in program.rows]
    (race,) = program.detect(batch=64).races.values()
    assert race.count == 500


def test_too_many_different_races_are_said(program):
    for block in range(detector.MAX_RACES + 5):
        program.write(1, block), program.read(2, block)
    found = program.detect()
    assert len(found.races) == detector.MAX_RACES
    assert found.undecided == {"only the first 100 different races of a test are reported"}


@pytest.mark.parametrize(("waits", "byte", "undecided"), [(False, 0, 1), (True, 0, 0), (False, 9999, 0)])
def test_forgotten_views_are_said_only_where_they_could_matter(program, waits, byte, undecided):
    for start in range(detector.MAX_VIEWS + 1):
        program.write(1, view=(start, (1,), (1,)))
    if waits:
        program.wait_stream(2, 1)
    program.read(2, view=(byte, (1,), (1,)))
    found = program.detect()
    assert (len(found.races), len(found.undecided)) == (0, undecided)
