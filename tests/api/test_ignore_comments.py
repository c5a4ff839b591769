import pytest

from pytest_gpucheck.api.findings import Location
from pytest_gpucheck.api.ignore_comments import parse
from pytest_gpucheck.policy.suppressions import comment_on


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


KERNEL = """__global__ void shift(float* out) {
  out[1] = 0;  // gpucheck: ignore[toy-bug] padded
  out[2] = 0;
  /* gpucheck: ignore */
  out[3] = out[4] +
           out[5];
  out[6] = out[7] +
           out[8];  // gpucheck: ignore[toy-bug]
  out[9] = 0;  // gpucheck: ignore[toy-smell]
  puts("// gpucheck: ignore");
}
// gpucheck: ignore"""


def test_a_comment_in_cuda_silences_any_checks_finding(tmp_path):
    (tmp_path / "op.cu").write_text(KERNEL)
    silenced = [n for n in range(1, 12) if comment_on(tmp_path, Location("op.cu", n), "toy-bug", "toy")]
    assert silenced == [2, 4, 5, 6, 7, 8]


@pytest.mark.parametrize(("name", "covers"), [("all", True), ("toy", True), ("other", False)])
def test_a_comment_takes_the_names_that_the_ini_file_takes(tmp_path, name, covers):
    (tmp_path / "a.py").write_text(f"bug()  # gpucheck: ignore[{name}]\n")
    assert bool(comment_on(tmp_path, Location("a.py", 1), "toy-bug", "toy")) == covers
