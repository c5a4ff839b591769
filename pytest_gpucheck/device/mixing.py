"""Calls that fail because their tensors are on different devices. Imports no torch."""

from __future__ import annotations

import re
from dataclasses import dataclass

_REFUSAL = re.compile(
    r"(?i)\bsame device\b|\bat least two devices\b|\b(?:on|two) different devices\b"
    r"|Input type \((?:torch\.|CPU|CUDA)[^)]*\) and (?:weight|bias) type \([^)]*\) should be the same"
)
_CUDA = re.compile(r"(?i)cuda")


@dataclass(frozen=True)
class Operand:
    name: str  # The operator's argument, or the user's variable.
    kind: str  # Such as "float32[4, 8]".
    device: str
    site: int  # The tap's, for where it was made; 0 if that is not known.


def is_refusal(error: BaseException | None) -> bool:
    """Whether this is torch's error for such a call."""
    if isinstance(error, AssertionError):  # As from torch.testing.assert_close.
        return any(
            str(one).startswith("The values for attribute 'device' do not match") for one in error.args
        )
    text = str(error).partition("\n")[0] if isinstance(error, RuntimeError) else ""
    if text.startswith("Tensor for ") and "is on CPU, but expected" in text:
        return True
    if text.startswith("Input type"):  # It says the same of two dtypes on one device.
        return bool(_REFUSAL.search(text)) and len(_CUDA.findall(text)) == 1
    return bool(_REFUSAL.search(text) and _CUDA.search(text)) or "as the indexed tensor (cpu)" in text
