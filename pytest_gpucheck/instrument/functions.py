"""Gives the C functions of a native part their types."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

Signatures = Mapping[str, tuple[Any, ...]]  # The result, then the arguments.


class Functions:
    """Each is an attribute, named without its prefix."""

    def __init__(self, library: ctypes.CDLL, prefix: str, signatures: Signatures) -> None:
        for name, (result, *arguments) in signatures.items():
            function = library[prefix + name]
            function.restype, function.argtypes = result, arguments
            setattr(self, name, function)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
