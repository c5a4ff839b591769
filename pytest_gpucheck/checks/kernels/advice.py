"""Why each hazard matters, and what to do about it."""

from __future__ import annotations

from pytest_gpucheck.device.kernel_events import Cause, Hazard

_WARP = 32
_WHY = {
    Cause.OUTSIDE_VIEW: (
        "The address lies in the tensor's storage, but is none of its elements. It belongs to another "
        "view, or to nobody."
    ),
    Cause.WILD_ADDRESS: "The pointer is null, points to freed memory, or points to host memory that is not "
    "pinned. A GPU stops with an illegal memory access, or uses another tensor's bytes.",
    Cause.DIFFERENT_BARRIERS: (
        "All threads of a block must wait at the same barrier. Otherwise a GPU may hang, or let some of "
        "them go on too early."
    ),
    Cause.BARRIER_NEVER_REACHED: "The threads that it waits for are themselves waiting, so a GPU hangs.",
    Cause.NOT_IN_MASK: (
        "A lane that takes part in a warp's shuffle, vote or barrier must be in the mask that it passes. "
        "Otherwise the result is undefined."
    ),
    Cause.ABSENT_LANE: (
        "A shuffle from a lane that takes no part gives an undefined value, and the kernel uses it."
    ),
    Cause.MISALIGNED: "A GPU stops with the error 'misaligned address', and every later CUDA call fails.",
    Cause.UNWRITTEN_SHARED: "Shared memory starts with whatever an earlier block left there, and this value "
    "reaches a result, an address or a branch.",
    Cause.OTHER_DEVICE: "A kernel runs on the current device, wherever its tensors are. Without peer access "
    "this is an illegal memory access. With it, the kernel is not ordered with the other device's work.",
    Cause.TRIALS_CHANGE_RESULT: (
        "The autotuner runs the kernel several times on the same tensors, so the first call for each key "
        "gives another result than later calls do."
    ),
}
_FIX = {
    Cause.WILD_ADDRESS: "Pass a CUDA tensor or pinned memory, and keep it alive until the kernel has run.",
    Cause.DIFFERENT_BARRIERS: (
        "Move the barrier out of the branches, so that every thread reaches the same one."
    ),
    Cause.BARRIER_NEVER_REACHED: "Let every thread that the barrier or mask names reach it, or name fewer.",
    Cause.NOT_IN_MASK: "Pass a mask that holds every lane that gets here. __ballot_sync, before the branch, "
    "computes one.",
    Cause.ABSENT_LANE: (
        "Let the whole warp take part, with a neutral value in its spare lanes, or ignore what comes from "
        "them."
    ),
    Cause.UNWRITTEN_SHARED: (
        "Write every element that is read, with a neutral value past the end of the data, and call "
        "__syncthreads() before the read."
    ),
}


def is_copy(hazard: Hazard) -> bool:
    return hazard.kernel.startswith("cudaMem") and not hazard.is_triton


def _distance(hazard: Hazard) -> str:
    """What a race's two threads have in common."""
    assert hazard.access and hazard.other
    if hazard.access.block != hazard.other.block:
        return "grid"
    width, height, _ = hazard.block_shape
    warps = {
        (x + width * (y + height * z)) // _WARP for x, y, z in (hazard.access.thread, hazard.other.thread)
    }
    return "warp" if len(warps) == 1 else "block"


def why(hazard: Hazard) -> str:
    if hazard.cause is Cause.RACE:
        unit = "Programs" if hazard.is_triton else "Blocks"
        return {
            "grid": f"{unit} run in any order, or at the same time, so either access can come first.",
            "block": (
                "No barrier lies between the two accesses, and the warps of a block run at their own pace."
            ),
            "warp": (
                "No barrier lies between the two accesses. The lanes of a warp need not run in step, even "
                "with volatile."
            ),
        }[_distance(hazard)]
    if hazard.cause is Cause.OUTSIDE_MEMORY:
        neighbour = "tensor" if hazard.memory and hazard.memory.space == "global" else "array"
        return f"On a GPU the access lands in another {neighbour} with no error, or stops the kernel."
    return _WHY[hazard.cause]


def fix(hazard: Hazard, name: str) -> str:
    """`name` is that of the argument or array, if it is known."""
    if hazard.cause is Cause.RACE:
        return _fix_race(hazard)
    if hazard.cause in (Cause.OUTSIDE_MEMORY, Cause.OUTSIDE_VIEW):
        return _fix_bounds(hazard, name or "the tensor")
    if hazard.cause is Cause.MISALIGNED:
        if hazard.is_triton:
            return "Remove the tl.multiple_of hint, or the cast of the pointer, that promises this alignment."
        return (
            f"Make this access only where the address is a multiple of {hazard.size}, and take single "
            "elements otherwise. A slice can be contiguous and still start at any element."
        )
    if hazard.cause is Cause.OTHER_DEVICE:
        if hazard.is_triton:
            return f"Launch inside `with torch.cuda.device({name or 'tensor'}.device):`."
        return "Put `const c10::cuda::CUDAGuard guard(tensor.device());` before the launch and its stream."
    if hazard.cause is Cause.TRIALS_CHANGE_RESULT:
        listed = f'["{name or "..."}"]'
        return (
            f"Pass restore_value={listed} to triton.autotune, or reset_to_zero={listed} if it starts at zero."
        )
    return _FIX[hazard.cause]


def _fix_bounds(hazard: Hazard, name: str) -> str:
    if is_copy(hazard):
        return "Pass a size in bytes that fits from this address on."
    if hazard.cause is Cause.OUTSIDE_VIEW:
        return (
            f"Index {name} by its strides, or pass it through .contiguous(), and mask what lies outside it."
        )
    if hazard.is_triton:
        return (
            f"Give the access a mask that keeps it within the bounds of {name} on every axis, and check the "
            "grid."
        )
    if hazard.memory and hazard.memory.space != "global":
        return "Keep the index inside the array, or make the array large enough for every thread."
    return f"Test the index against both ends of {name} before the access, and check the size of the grid."


def _fix_race(hazard: Hazard) -> str:
    distance = _distance(hazard)
    atomic = "tl.atomic_add" if hazard.is_triton else "atomicAdd"
    if distance == "grid":
        unit = "program" if hazard.is_triton else "block"
        return (
            f"Give each {unit} elements of its own, use an atomic such as {atomic}, or split the launch in "
            "two."
        )
    barrier = (
        "tl.debug_barrier()"
        if hazard.is_triton
        else {"warp": "__syncwarp()"}.get(distance, "__syncthreads()")
    )
    return f"Put {barrier} between the two accesses. If threads add to one element, use {atomic}."
