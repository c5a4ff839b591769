"""A module of PTX with its variables, the kernels that have been made ready from it, and a launch of one."""

from __future__ import annotations

import ctypes
import functools
import math
import re
import weakref
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pytest_gpucheck.device.kernel_events import Argument, SourceLine, Triple
from pytest_gpucheck.device.simulator.ptx import interface, reading
from pytest_gpucheck.device.simulator.ptx.interface import Source, Space
from pytest_gpucheck.device.simulator.ptx.lowering import lower
from pytest_gpucheck.device.simulator.ptx.lowering.code import window_of
from pytest_gpucheck.device.simulator.ptx.lowering.encoding import encode
from pytest_gpucheck.device.simulator.ptx.lowering.functions import RESERVED
from pytest_gpucheck.device.simulator.ptx.lowering.origins import follow_pointers
from pytest_gpucheck.device.simulator.ptx.reading import Variable

# An address among a variable's initial values, or the byte of it that a mask picks.
_ADDRESS = re.compile(r"(?:(0x[Ff0]+)\()?(?:generic\()?([A-Za-z_$][\w$]*)\)?(?:\+(\d+))?\)?")
# As `float("nan")` and `NAN` compile. The maths library's own results have other bits.
NANS = {0x7E00, 0x7FC0, 0x7E007E00, 0x7FC07FC0, 0x7FC00000, 0x7FF8000000000000}
_ALIGNMENT = 256


class Module:
    def __init__(self, text: str) -> None:
        self.text = reading.Text(text)
        self.entries = {function.name for function in self.text.functions.values() if function.is_entry}
        self._kernels: dict[str, Kernel] = {}
        self._memory: dict[tuple[Variable, int], ctypes.Array[ctypes.c_char]] = {}

    def kernel(self, name: str) -> Kernel:
        if name not in self._kernels:
            self._kernels[name] = Kernel(self, name)
        return self._kernels[name]

    def variable(self, name: str, device: int) -> tuple[int, int]:
        """The address and size of a `__device__` or `__constant__` variable. Each device has its own."""
        variable = self.text.variables[name]
        return self.address_of(variable, device), variable.size

    def address_of(self, variable: Variable, device: int) -> int:
        is_new = (variable, device) not in self._memory
        if is_new:
            self._memory[variable, device] = ctypes.create_string_buffer(variable.size + _ALIGNMENT)
        address = -(-ctypes.addressof(self._memory[variable, device]) // _ALIGNMENT) * _ALIGNMENT
        if is_new:
            values = (self._initial(value, variable.type, device) for value in variable.values)
            initial = b"".join(value.to_bytes(16, "little")[: variable.item_size] for value in values)
            ctypes.memmove(address, initial, min(len(initial), variable.size))
        return address

    def named_by(self, variable: Variable) -> list[Variable]:
        """The variables whose addresses it holds at first."""
        names = [found[2] for value in variable.values if (found := _ADDRESS.fullmatch(value))]
        return [self.text.variables[name] for name in names if name in self.text.variables]

    def _initial(self, text: str, kind: str, device: int) -> int:
        if not (found := _ADDRESS.fullmatch(text)):
            return reading.number(text, kind)
        mask, name, offset = found.groups()
        if name in self.text.variables:
            address = self.address_of(self.text.variables[name], device) + int(offset or 0)
        else:  # No indirect call finds a function that the module only declares.
            address = self.text.functions[name].address if name in self.text.functions else 0
        return (address & int(mask, 16)) >> (int(mask, 16).bit_length() - 8) if mask else address


class Kernel:
    def __init__(self, module: Module, name: str) -> None:
        self.module, self.name = module, name
        function = module.text.functions[name]
        code = lower(module.text, function)
        written = follow_pointers(code)
        self.written_parameters = None if written is None else array("q", written).tobytes()
        self.parameter_offsets = tuple(code.parameter_offsets)
        self.parameter_sizes = tuple(parameter.size for parameter in function.formals)
        self.variables = list(code.variables)
        for variable in self.variables:  # It grows meanwhile.
            self.variables += [
                one for one in dict.fromkeys(module.named_by(variable)) if one not in self.variables
            ]
        self.shared_bytes = sum(
            one.size for one in self.variables if one.space is Space.SHARED and one is not RESERVED
        )
        limit = re.search(r"\.(?:max|req)ntid\s+([\d,\s]+)", function.directives)
        self.max_threads = math.prod(map(int, re.findall(r"\d+", limit[1]))) if limit else 1024
        self.has_nan_constant = any(
            source is Source.CONSTANT and value in NANS for source, value, _ in code.initials.values()
        )
        self._statements = [instruction.statement for instruction in code.instructions]
        self._encoded = encode(code)
        self._tables: dict[int, bytes] = {}

    @functools.cached_property
    def program(self) -> int:
        """The machine's copy of the code."""
        native = interface.library()
        code, operands, names, initials, frame_bytes = self._encoded
        program: int = native.load(
            code.tobytes(),
            len(self._statements),
            operands.tobytes(),
            (ctypes.c_char_p * len(names))(*(name.encode() for name in names)),
            len(names),
            initials.tobytes(),
            len(initials) // 4,
            frame_bytes,
        )
        weakref.finalize(self, native.unload, program).atexit = False
        return program

    def variable_table(self, device: int) -> bytes:
        if device not in self._tables:
            rows = array("q")
            for number, variable in enumerate(self.variables):
                is_global = variable.space in (Space.GLOBAL, Space.CONST)
                address = self.module.address_of(variable, device) if is_global else window_of(number)
                rows.extend((variable.space, address, variable.size, variable is RESERVED))
            self._tables[device] = rows.tobytes()
        return self._tables[device]

    def text_at(self, pc: int) -> str:
        return " ".join(self._statements[pc].text.split())

    def lines_at(self, pc: int) -> tuple[SourceLine, ...]:
        files = self.module.text.files
        return tuple(
            SourceLine(files[file], line)
            for file, line in self._statements[pc].lines
            if line and file in files
        )


@dataclass(slots=True)
class Launch:
    kernel: Kernel
    grid: Triple
    block: Triple
    shared_bytes: int
    parameters: Sequence[bytes]
    device: int = 0
    arguments: Mapping[int, Argument] = field(default_factory=dict)  # By the position of their parameter.
    is_triton: bool = False
    title: str = ""
