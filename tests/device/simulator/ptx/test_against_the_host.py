"""Seeded random kernels give the same bits on the engine as the same code compiled for the host.

The narrow formats are converted on the host by NVIDIA's own headers. KERNEL_SEEDS asks for more programs.
"""

import ctypes
import os
import random
import subprocess

import numpy as np
import pytest
from bare_engine import aligned, compiled, cuda_home, run_clean

FUNCTIONS, THREADS, INPUTS, RESULTS = 12, 200, 8, 24
INTEGERS = ("int8_t", "uint8_t", "int16_t", "uint16_t", "int32_t", "uint32_t", "int64_t", "uint64_t")
FLOATS = ("float", "double")
PRELUDE = r"""
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#ifdef __CUDACC__
#define BOTH __device__ __forceinline__
#define APART __device__ __noinline__
#define EITHER(device, host) (device)
#else
#define BOTH static inline
#define APART static
#define EITHER(device, host) (host)
#endif
typedef uint64_t u64;
typedef uint32_t u32;
template <class To, class From> BOTH To bits(From from) {
  To to = 0;
  memcpy(&to, &from, sizeof(To) < sizeof from ? sizeof(To) : sizeof from);
  return to;
}
template <class T> BOTH u64 result(T x) { return x != x ? 0xbad : bits<u64>(x); }
template <class T> BOTH T divide(T a, T b) { return b == 0 || b == T(-1) ? a : a / b; }
template <class T> BOTH T modulo(T a, T b) { return b == 0 || b == T(-1) ? a : a % b; }
template <class T> BOTH T lower(T a, T b) { return a < b ? a : b; }
template <class T, class F> BOTH T whole(F x) {
  return x > (std::is_signed_v<T> ? -100 : 0) && x < 100 ? T(x) : T(1);
}
BOTH u32 rotate(u32 x, u32 by) { return x << (by & 31) | x >> (-by & 31); }
BOTH int leading(u64 x) { return EITHER(__clzll(x), x ? __builtin_clzll(x) : 64); }
BOTH int lowest(u32 x) { return EITHER(__ffs(x), __builtin_ffs(x)); }
BOTH int ones(u64 x) { return EITHER(__popcll(x), __builtin_popcountll(x)); }
BOTH u64 high(u64 a, u64 b) { return (unsigned __int128)a * b >> 64; }
BOTH u64 wide_sum(u64 a, u64 b, u64 c) {
  return (((unsigned __int128)a << 64 | b) - c + ((unsigned __int128)c << 7)) >> 60;
}
BOTH int32_t high32(int32_t a, int32_t b) { return int64_t(a) * b >> 32; }
BOTH u32 swapped(u32 x) { return x >> 24 | (x >> 8 & 0xff00) | (x & 0xff00) << 8 | x << 24; }
BOTH float e4m3(float x) { return float(__nv_fp8_e4m3(x)); }
BOTH float e5m2(float x) { return float(__nv_fp8_e5m2(x)); }
"""
OF_INTEGERS = [
    *(f"u64({{i}}) {sign} u64({{i}})" for sign in "+-*"),
    *(f"u32({{i}}) {sign} u32({{i}})" for sign in "+-*"),
    *(f"{{i}} {sign} {{i}}" for sign in ("&", "|", "^", "<", ">=", "==")),
    *(f"{name}<{{T}}>({{i}}, {{i}})" for name in ("divide", "modulo", "lower")),
    *(
        "~{i}",
        "{i} >> ({i} & 7)",
        "int64_t({i}) >> ({i} & 63)",
        "u64({i}) << ({i} & 63)",
        "{i} / 7",
        "{i} % 10",
    ),
    *("{i} >> 3 & 31", "rotate({i}, {i})", "leading({i})", "lowest({i})", "ones({i})", "high({i}, {i})"),
    *("wide_sum({i}, {i}, {i})", "high32({i}, {i})", "swapped({i})", "{i} ? {i} : {i}", "table[{i} & 7]"),
    *("whole<{T}>({f})", "{f} < {f}", "!({f} >= {f})", "{f} != {f}", "helper({i}, {f})"),
]
OF_FLOATS = [
    *(f"{{f}} {sign} {{f}}" for sign in "+-*/"),
    *(
        f"{name}({{T}}({{f}}))"
        for name in ("std::sqrt", "std::fabs", "std::floor", "std::ceil", "std::rint", "-")
    ),
    *("std::fma({T}({f}), {T}({f}), {T}({f}))", "std::trunc({f})", "{i}", "{i} ? {f} : {f}"),
    *("std::fmod(float({f}), 3.f)", "e4m3({f})", "e5m2({f})", "__half2float(__double2half({f}))"),
    *(f"__half2float(__float2half_{mode}({{f}}))" for mode in ("rn", "rz", "rd", "ru")),
    *(f"__bfloat162float(__float2bfloat16_{mode}({{f}}))" for mode in ("rn", "rz", "rd", "ru")),
    *(
        f"__half2float({name}(__float2half({{f}}), __float2half({{f}})))"
        for name in ("__hadd_rn", "__hmul_rn")
    ),
    *(
        f"__bfloat162float({name}(__float2bfloat16({{f}}), __float2bfloat16({{f}})))"
        for name in ("__hsub_rn", "__hmul_rn")
    ),
]


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.variables = {f"v{at}": kind for at, kind in enumerate(INTEGERS + FLOATS * 2)}

    def expression(self, kinds, depth):
        choose, kind = self.random.choice, self.random.choice(kinds)
        if not depth:
            return choose([name for name, own in self.variables.items() if own in kinds])
        text = choose(OF_INTEGERS if kinds is INTEGERS else OF_FLOATS).replace("{T}", kind)
        for hole, inner in (("{i}", INTEGERS), ("{f}", FLOATS)):
            while hole in text:
                text = text.replace(hole, self.expression(inner, self.random.randrange(depth)), 1)
        return f"{kind}({text})"

    def statement(self, depth):
        name, kind = self.random.choice(list(self.variables.items()))
        integer = self.expression(INTEGERS, 1)
        form = self.random.randrange(9) if depth else 8
        if form >= 5:
            return f"{name} = {self.expression(INTEGERS if kind in INTEGERS else FLOATS, 2)};"
        first, second = (self.statement(depth - 1) + self.statement(depth - 1) for _ in range(2))
        return [
            f"if ({integer} & 1) {{ {first} }} else {{ {second} }}",
            f"for (int n = {integer} & 3; n > 0; n--) {{ {first} if (v4 & 8) break; {second} }}",
            f"switch ({integer} & 7) {{ case 0: {first} case 3: {second} break; case 5: v7 += 9; }}",
            f"table[{integer} & 7] += v6; {first}",
            f"if (({integer} & 31) == 3) return; {first}",
        ][form]

    def function(self, name):
        lines = [f"BOTH void {name}(const u64* in, u64* out) {{", "u64 table[8]; memcpy(table, in, 64);"]
        for at, (variable, kind) in enumerate(self.variables.items()):
            value = f"in[{at}]" if kind in INTEGERS else f"bits<double>(in[{at % 4 + 4}])"
            lines.append(f"{kind} {variable} = {value};")
        for _ in range(RESULTS // len(self.variables)):
            lines += [self.statement(2) for _ in range(4)]
            lines += [f"*out++ = result({variable});" for variable in self.variables]
        return "\n".join([*lines, "}"])


def program(seed):
    writer = Writer(seed)
    parts = [PRELUDE, "APART int16_t helper(int8_t a, double b) { return b > 1 ? a * 3 : a - 200; }"]
    for number in range(FUNCTIONS):
        call = f"f{number}(in + t * {INPUTS}, out + t * {RESULTS});"
        parts += [
            writer.function(f"f{number}"),
            f'#ifdef __CUDACC__\nextern "C" __global__ void run{number}(const u64* in, u64* out) {{',
            f"int t = blockIdx.x * blockDim.x + threadIdx.x; {call} }}\n#else",
            f'extern "C" void run{number}(const u64* in, u64* out) {{',
            f"for (int t = 0; t < {THREADS}; t++) {call} }}\n#endif",
        ]
    return "\n".join(parts)


def inputs(seed):
    generator = np.random.default_rng(seed)
    numbers = generator.integers(0, 2**64, (THREADS, INPUTS), np.uint64)
    numbers[::3] >>= generator.integers(0, 64, numbers[::3].shape, np.uint64)
    floats = generator.normal(size=(THREADS, 4)) * 10.0 ** generator.integers(-9, 7, (THREADS, 4))
    floats[::5] = generator.choice(
        [0.0, -0.0, 0.5, 2.5, 1e-40, 65520.0, np.inf, -np.inf, np.nan], (THREADS // 5, 4)
    )
    numbers[:, 4:] = floats.view(np.uint64)
    return aligned(numbers)


@pytest.mark.parametrize("seed", range(int(os.environ.get("KERNEL_SEEDS", "1"))))
def test_random_kernels(seed, tmp_path):
    (source := tmp_path / "program.cu").write_text(program(seed))
    module = compiled(source, "-fmad=false", f"-arch=compute_{(89, 80, 75)[seed % 3]}")
    flags = ["-x", "c++", "-std=c++17", "-ffp-contract=off", "-shared", "-fPIC", f"-I{cuda_home()}/include"]
    subprocess.run(["g++", *flags, source, "-o", tmp_path / "host.so"], check=True)
    host, given = ctypes.CDLL(str(tmp_path / "host.so")), inputs(seed)
    for name in (f"run{number}" for number in range(FUNCTIONS)):
        found, expected = (aligned(np.zeros((THREADS, RESULTS), np.uint64)) for _ in range(2))
        host[name](given.ctypes, expected.ctypes)
        run_clean(module, name, 2, THREADS // 2, given, found)
        assert expected.any()
        np.testing.assert_array_equal(found, expected, err_msg=name)
