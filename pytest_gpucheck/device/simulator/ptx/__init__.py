"""Runs PTX on the CPU, and judges what its threads do. It knows nothing of torch or pytest.

`reading` splits a module's text, `lowering/` turns a kernel into a few kinds of instruction, and the machine
in `native/` runs those. `machine.run` is the way in.
"""

from pytest_gpucheck.device.simulator.ptx.kernel import Kernel, Launch, Module

__all__ = ["Kernel", "Launch", "Module"]
