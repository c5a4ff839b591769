import pytest

from pytest_gpucheck.api.ignore_comments import parse


@pytest.mark.parametrize(
    ("text", "rules", "reason"),
    [
        ("# gpucheck: ignore[stream-race]", ("stream-race",), ""),
        ("#GPUcheck:Ignore [Stream-Race,nan]: benign", ("stream-race", "nan"), "benign"),
        ("# noqa: E501  # gpucheck: ignore[nan] - a probe", ("nan",), "a probe"),
        ("// gpucheck: ignore runs once\r", (), "runs once"),
        ("/* gpucheck: ignore[unchecked-launch] in a macro */ \\", ("unchecked-launch",), "in a macro"),
    ],
)
def test_forms(text, rules, reason):
    comment = parse(text, "a.py", 3)
    assert (comment.rules, comment.reason) == (rules, reason)


@pytest.mark.parametrize(
    "text",
    ["# gpucheck: ignored", "# gpucheck: ignore[nan", "# gpucheck: ignore [nan", "# type: ignore[nan]"],
)
def test_near_misses_silence_nothing(text):
    assert parse(text, "a.py", 3) is None
