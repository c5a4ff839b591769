"""The check's name and rules."""

from pytest_gpucheck.api.findings import Rule

NAME = "launches"

UNCHECKED = Rule("unchecked-launch", "A kernel launch whose status is lost on some path.")
DEFAULT_STREAM = Rule("default-stream-launch", "A PyTorch extension launches a kernel on the default stream.")
