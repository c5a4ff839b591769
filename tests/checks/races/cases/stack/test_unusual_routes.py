"""Work that an operator's schema does not tell of, and calls with other values below them. Model-labelled."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.jit._script import script  # torch 2.16 no longer has this name in torch.jit.
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def ones(*shape, **options):
    return torch.ones(shape, device="cuda", **options)  # earlier


def forked():
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    return side


class Scaled(TorchDispatchMode):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {})) * self.scale


class Redispatching(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function.redispatch(torch.DispatchKeySet(torch.DispatchKey.CUDA), *args, **(kwargs or {}))


class Passing(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        with torch._C._DisableTorchDispatch():
            return function(*args, **(kwargs or {}))


def as_tangent(x):
    with forward_ad.dual_level():
        return forward_ad.make_dual(ones(4, 4), x).sin()  # earlier


def in_mode(mode, x):
    with mode:
        return x.sin()  # earlier


def autocast(x):
    with torch.autocast("cuda"):
        return x.mm(x)  # earlier


READERS = {
    "grad": lambda x: torch.func.grad(lambda x: x.sin().sum())(x),  # earlier
    "vjp": lambda x: torch.func.vjp(torch.sin, x),  # earlier
    "jvp": lambda x: torch.func.jvp(torch.sin, (ones(4, 4),), (x,)),  # earlier
    "closure": lambda x: torch.vmap(torch.func.grad(lambda y: (y * x.cos()).sum()))(ones(2, 4)),  # earlier
    "functionalize": lambda x: torch.func.functionalize(lambda x: x.sin().add_(1))(x),  # earlier
    "tangent": as_tangent,
    "autocast": autocast,
    "mode": lambda x: in_mode(Scaled(x), ones(4, 4)),
    "redispatch": lambda x: in_mode(Redispatching(), x),
    "subclass": lambda x: torch.Tensor._make_subclass(Passing, x).sin(),  # earlier
    "resize": lambda x: x.resize_(1024, 4),  # earlier
    "resize_storage": lambda x: x.untyped_storage().resize_(4096),  # earlier
}
each_reader = pytest.mark.parametrize("read", READERS.values(), ids=READERS)


@each_reader
def test_bug_input_is_overwritten(read):
    x = ones(4, 4)
    side = forked()
    read(x)
    with torch.cuda.stream(side):
        x.zero_()  # expect: stream-race
    torch.cuda.synchronize()


@each_reader
def test_ok_input_is_overwritten_after_a_wait(read):
    x = ones(4, 4)
    read(x)
    with torch.cuda.stream(forked()):
        x.zero_()
    torch.cuda.synchronize()


def test_bug_resize_copies_what_is_being_written():
    with torch.cuda.stream(torch.cuda.Stream()):
        x = ones(4)
    x.record_stream(torch.cuda.current_stream())
    x.resize_(4096)  # expect: stream-race
    torch.cuda.synchronize()


def test_ok_resize_that_keeps_the_block_reads_nothing():
    with torch.cuda.stream(torch.cuda.Stream()):
        x = ones(4)
    x.resize_(2).resize_(4)
    torch.cuda.synchronize()


def test_bug_out_grows_inside_its_storage():
    x, buffer = ones(4), ones(4)
    with torch.cuda.stream(forked()):
        torch.neg(x, out=buffer[:0])  # earlier
    buffer.sum()  # expect: stream-race
    torch.cuda.synchronize()


def test_bug_tangent_of_a_result():
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(ones(4), ones(4))
        with torch.cuda.stream(forked()):
            result = dual.exp()  # earlier
        forward_ad.unpack_dual(result).tangent.sum()  # expect: stream-race
        torch.cuda.synchronize()


def use_cached_cast(wait):
    weight, batch = ones(4, 4, requires_grad=True), ones(4, 4, dtype=torch.float16)
    with torch.autocast("cuda"):
        with torch.cuda.stream(side := forked()):
            torch.mm(batch, weight)  # earlier
        if wait:
            torch.cuda.current_stream().wait_stream(side)
        torch.mm(batch, weight)  # expect: stream-race
        torch.cuda.synchronize()


def test_bug_weight_that_autocast_cast_on_another_stream():
    use_cached_cast(wait=False)


def test_ok_weight_that_autocast_cast_before_a_wait():
    use_cached_cast(wait=True)


def test_ok_mode_moves_the_work_to_the_writers_stream():
    class OnSide(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            with torch.cuda.stream(side):
                return function(*args, **(kwargs or {}))

    with torch.cuda.stream(side := torch.cuda.Stream()):
        x = ones(4)
    in_mode(OnSide(), x)
    torch.cuda.synchronize()


def test_ok_selective_checkpoint():
    def contexts():
        return create_selective_checkpoint_contexts(lambda *args, **kwargs: CheckpointPolicy.MUST_SAVE)

    x = ones(4, 4, requires_grad=True)
    with torch.cuda.stream(forked()):
        checkpoint(lambda x: x.mm(x).sin(), x, use_reentrant=False, context_fn=contexts).sum().backward()
    torch.cuda.synchronize()


def test_bug_write_in_a_scripted_loop():
    @script
    def copy_rows(target: torch.Tensor, source: torch.Tensor):
        for row in range(source.size(0)):
            target[row : row + 1] = source[row : row + 1]

    x, source = ones(3, 2), ones(3, 2)
    with torch.cuda.stream(forked()):
        copy_rows(x, source)  # earlier
    x.sum()  # expect: stream-race
    torch.cuda.synchronize()


@torch.library.custom_op("gpucheck_cases::looks_first", mutates_args=["x"])
def looks_first(x: torch.Tensor) -> None:
    """As if it then launched a raw kernel."""
    x.max()


def test_bug_custom_operator_reads_with_torch_and_writes_without():
    x = ones(4)
    with torch.cuda.stream(forked()):
        looks_first(x)  # earlier
    x.sum()  # expect: stream-race
    torch.cuda.synchronize()


def test_ok_copy_to_meta_takes_only_the_shape():
    with torch.cuda.stream(torch.cuda.Stream()):
        x = ones(4)
    x.to("meta").copy_(x)
    torch.cuda.synchronize()


def test_bug_values_of_a_sparse_tensor():
    indices, values = torch.tensor([[0, 1], [1, 0]], device="cuda"), ones(2)
    sparse = torch.sparse_coo_tensor(indices, values, (2, 2), is_coalesced=True, check_invariants=False)
    with torch.cuda.stream(forked()):
        values.add_(1)  # earlier
    assert sparse._nnz() == 2 and sparse.is_coalesced()
    sparse.neg()  # expect: stream-race
    torch.cuda.synchronize()
