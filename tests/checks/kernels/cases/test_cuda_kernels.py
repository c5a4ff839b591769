"""Each kernel stands before its tests, and takes its fix as a flag. Model-labelled.

They include nothing of torch's, so they build in a second or two.
"""

import ctypes

import pytest
import torch
from torch.utils.cpp_extension import load_inline

SOURCES = []


@pytest.fixture(scope="module")
def library():
    return ctypes.CDLL(load_inline("hazards", "", SOURCES, no_implicit_headers=True, is_python_module=False))


@pytest.fixture
def call(library):
    def run(name, *arguments):
        values = [ctypes.c_void_p(x.data_ptr()) if isinstance(x, torch.Tensor) else x for x in arguments]
        getattr(library, name)(*values)

    return run


def ramp(*shape, device="cuda"):
    return torch.arange(1.0, torch.Size(shape).numel() + 1, device=device).view(shape)


SOURCES += [r"""
namespace {
template <class T>
__device__ void put(T* to, int at, T value) {
  to[at] = value;  // expect: out-of-bounds
}
template <class T>
__global__ void __launch_bounds__(64) fill_rows(T value, /* all of it */ T* __restrict__ cache, int rows) {
  if (blockIdx.x < rows) put(cache, blockIdx.x * blockDim.x + threadIdx.x, value);
}
}
extern "C" void fill(float* cache, int rows) { fill_rows<<<5, 8>>>(7.f, cache, rows); }
"""]  # fmt: skip


def test_bug_one_row_too_many(call):
    cache, neighbour = ramp(4, 8), ramp(200)
    for _ in range(3):
        call("fill", cache, 5)
    assert cache.eq(7).all() and neighbour.equal(ramp(200))


def test_ok_rows_counted(call):
    call("fill", ramp(4, 8), 4)


SOURCES += [r"""
__global__ void rotate(float* x, bool wait) {
  __shared__ float tile[64];
  tile[threadIdx.x] = x[threadIdx.x];  // expect: kernel-race
  if (wait) __syncthreads();
  if (threadIdx.x < 32) x[threadIdx.x] = tile[threadIdx.x + 32];  // other: kernel-race
}
extern "C" void rotate_once(float* x, bool wait) { rotate<<<1, 64>>>(x, wait); }
"""]  # fmt: skip


def test_bug_tile_read_before_the_barrier(call):
    call("rotate_once", ramp(64), False)


def test_ok_tile_read_after_the_barrier(call):
    x = ramp(64)
    call("rotate_once", x, True)
    assert x[0] == 33


SOURCES += [r"""
__global__ void total(const float* x, float* sum, bool atomic) {
  if (atomic) atomicAdd(sum, x[blockIdx.x]);
  else *sum += x[blockIdx.x];  // expect: kernel-race
}
extern "C" void add_up(float* x, float* sum, bool atomic) { total<<<4, 1>>>(x, sum, atomic); }
"""]  # fmt: skip


def test_bug_blocks_add_to_one_element(call):
    call("add_up", ramp(4), torch.zeros(1, device="cuda"), False)


def test_ok_blocks_add_atomically(call):
    total = torch.zeros(1, device="cuda")
    call("add_up", ramp(4), total, True)
    assert total == 10


SOURCES += [r"""
__global__ void halves(float* x, bool together) {
  if (together || threadIdx.x < 32) {
    x[threadIdx.x] *= 2;
    __syncthreads();  // expect: barrier-divergence
    x[threadIdx.x + 64] = 1;
  } else {
    x[threadIdx.x + 128] -= 3;
    __syncthreads();  // other: barrier-divergence
    atomicAdd(x + 255, 1);
  }
}
extern "C" void split(float* x, bool together) { halves<<<1, 64>>>(x, together); }
"""]  # fmt: skip


def test_bug_each_warp_has_its_own_barrier(call):
    call("split", ramp(256), False)


def test_ok_warps_meet(call):
    call("split", ramp(256), True)


SOURCES += [r"""
__global__ void sum_four(const float* x, float* out) {
  const float4 four = *reinterpret_cast<const float4*>(x);  // expect: misaligned-access
  *out = four.x + four.y + four.z + four.w;
}
extern "C" void four(float* x, float* out) { sum_four<<<1, 1>>>(x, out); }
"""]  # fmt: skip


def test_bug_vector_load_of_a_slice(call):
    whole = ramp(16)
    call("four", whole[1:7], ramp(1))


def test_ok_vector_load_of_an_aligned_slice(call):
    out = ramp(1)
    call("four", ramp(16)[4:], out)
    assert out == 26


SOURCES += [r"""
__global__ void neighbours(float* x, bool pad) {
  __shared__ float halo[33];
  halo[threadIdx.x] = x[threadIdx.x];
  if (pad && threadIdx.x == 0) halo[32] = 0;
  __syncthreads();
  x[threadIdx.x] = halo[threadIdx.x + 1];  // expect: uninitialized-shared
}
extern "C" void shift(float* x, bool pad) { neighbours<<<1, 32>>>(x, pad); }
"""]  # fmt: skip


def test_bug_halo_never_written(call):
    call("shift", ramp(32), False)


def test_ok_halo_padded(call):
    call("shift", ramp(32), True)


SOURCES += [r"""
__global__ void negate_all(float* x) { x[threadIdx.x] = -x[threadIdx.x]; }
extern "C" void negate(float* x) { negate_all<<<1, 4>>>(x); }
extern "C" void clear(float* x, int bytes) { cudaMemset(x, 0, bytes); }
"""]  # fmt: skip


def test_bug_tensor_of_the_other_device(library):
    x = ramp(4, device="cuda:1")
    pointer = ctypes.c_void_p(x.data_ptr())
    torch.cuda.synchronize(1)
    library.negate(pointer)  # expect: wrong-device
    torch.cuda.synchronize(0)


def test_ok_device_made_current(call):
    with torch.cuda.device(1):
        call("negate", ramp(4))


def test_bug_memset_counts_too_many_bytes(library):
    x = ramp(4)
    library.clear(ctypes.c_void_p(x.data_ptr()), 32)  # expect: out-of-bounds
    assert x.tolist() == [0] * 4


def test_ok_memset_fits(call):
    call("clear", ramp(4), 16)
