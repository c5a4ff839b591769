"""Which failures are put down to something that the simulator lacks, and so become skips."""

import traceback
import unittest

import pytest

from pytest_gpucheck.device import gaps

GAP = gaps.message("jiterator kernels")


def unsupported():
    raise NotImplementedError(GAP)


def wrapped():
    try:
        unsupported()
    except NotImplementedError as error:
        raise ValueError("the kernel failed") from error


def expects_other_words():
    with pytest.raises(RuntimeError, match="out of range"):
        unsupported()


def expects_other_words_in_unittest():
    unittest.TestCase().assertRaisesRegex(RuntimeError, "out of range", unsupported)


def fallback_asserts():
    try:
        unsupported()
    except NotImplementedError as error:
        assert 1 + 1 == 3, f"the fallback after {error} is wrong"


def fallback_raises():
    try:
        unsupported()
    except NotImplementedError:
        {}["the fallback's key"]


def quotes_the_driver():
    assert "Found no NVIDIA driver" in "All is well."


def fails_with_the_drivers_words():
    pytest.fail("no advice on 'Found no NVIDIA driver'")


@pytest.mark.parametrize(
    ("program", "gap"),
    [
        *(
            (program, GAP)
            for program in (unsupported, wrapped, expects_other_words, expects_other_words_in_unittest)
        ),
        *(
            (program, None)
            for program in (
                fallback_asserts,
                fallback_raises,
                quotes_the_driver,
                fails_with_the_drivers_words,
            )
        ),
    ],
)
def test_only_a_failure_that_the_gap_caused_is_put_down_to_it(program, gap):
    with pytest.raises((Exception, pytest.fail.Exception)) as raised:
        program()
    assert gaps.behind(raised.value) == gap


@pytest.mark.parametrize(
    ("program", "gap"), [(wrapped, GAP), (fallback_raises, None), (quotes_the_driver, None)]
)
def test_the_same_holds_in_the_traceback_of_a_child(program, gap):
    with pytest.raises((ValueError, KeyError, AssertionError)) as raised:
        program()
    assert gaps.behind(Exception("".join(traceback.format_exception(raised.value)))) == gap
