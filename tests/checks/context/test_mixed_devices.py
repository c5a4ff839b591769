"""A test that fails on tensors from two devices."""

import textwrap

import pytest
from harness import run_pytest

PROGRAM = """\
import numpy, pytest, torch

TABLE = torch.arange(4.0)

def make_mask(size):
    return torch.ones(size)

class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.full((4,), 2.0)

    def forward(self, x):
        return x * self.scale

def test_plain():
    x = torch.ones(4, device="cuda")
    mask = torch.ones(4)
    x + mask

def test_temporary():
    torch.ones(4, device="cuda") * make_mask(4)

def test_global():
    torch.cat([torch.ones(4, device="cuda"), TABLE])

def test_attribute():
    Scaled().cuda()(torch.ones(4, device="cuda"))

def test_module():
    model = torch.nn.Conv1d(1, 1, 1)
    model(torch.ones(1, 1, 4, device="cuda"))

def test_two_gpus():
    a = torch.ones(4, device="cuda:0")
    b = torch.ones(4, device="cuda:1")
    a @ b

def test_index():
    index = torch.zeros(2, dtype=torch.long, device="cuda")
    TABLE[index]

def test_attention():
    query = torch.ones(1, 1, 2, 8, device="cuda")
    key = torch.ones(1, 1, 2, 8)
    torch.nn.functional.scaled_dot_product_attention(query, key, key)

def test_numpy():
    torch.ones(4, device="cuda") + torch.from_numpy(numpy.ones(4))

def test_comparison():
    result = torch.ones(4, device="cuda")
    torch.testing.assert_close(result, TABLE)

def test_expected():
    with pytest.raises(RuntimeError):
        torch.ones(4, device="cuda") + TABLE

def test_other_error():
    torch.nn.Conv1d(1, 1, 1).cuda()(torch.ones(1, 1, 4, device="cuda").double())
"""


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    (folder / "test_it.py").write_text(PROGRAM)
    return run_pytest(folder, "--gpucheck", "--gpucheck-checks=context", "-rN", device="sim")


def test_report_in_full(outcome):
    expected = """
        mixed-devices: test_it.py:19 uses tensors from cuda:0 and cpu in one operator

          Refused by aten::add
            test_it.py:19 in test_plain
              19 | x + mask

          x: float32[4] on cuda:0, made at
            test_it.py:17 in test_plain
              17 | x = torch.ones(4, device="cuda")

          mask: float32[4] on cpu, made at
            test_it.py:18 in test_plain
              18 | mask = torch.ones(4)

          Why: an operator takes its tensors from one device, and torch does not move them there by itself.
          Fix: at test_it.py:18, make mask with device=x.device, or move it with .to(x.device)
    """
    assert textwrap.dedent(expected) in outcome.output


@pytest.mark.parametrize(
    ("test", "made", "fix"),
    [
        ("temporary", {22, 6}, 'at test_it.py:6, make the tensor with device="cuda:0"'),
        ("global", {25, 3}, 'at test_it.py:3, make TABLE with device="cuda:0"'),
        ("attribute", {28, 11}, "at test_it.py:11, keep the tensor with self.register_buffer"),
        ("module", {32, 31}, 'move the module that test_it.py:31 makes, with .to("cuda:0")'),
        ("two_gpus", {35, 36}, "at test_it.py:36, make b with device=a.device"),
        ("index", {3, 40}, 'at test_it.py:3, make TABLE with device="cuda:0"'),
        ("attention", {44, 45}, "at test_it.py:45, make key with device=query.device"),
        ("comparison", {52, 3}, 'at test_it.py:3, make TABLE with device="cuda:0"'),
        ("numpy", {49}, 'before test_it.py:49, move the tensor from cpu with .to("cuda:0")'),
    ],
)
def test_finding_says_where_each_tensor_was_made(outcome, test, made, fix):
    (finding,) = outcome.findings(f"test_{test}")
    assert finding["rule"] == "mixed-devices" and outcome.outcomes[f"test_it.py::test_{test}"] == "failed"
    assert {part["stack"][0]["line"] for part in finding["evidence"][1:] if part["stack"]} == made
    assert finding["fix"].startswith(fix)


def test_other_tests_get_no_finding(outcome):
    assert outcome.findings("test_expected") == outcome.findings("test_other_error") == []


def test_only_the_other_failure_may_be_down_to_rounding(outcome):
    assert outcome.output.count("rounding") == 1
