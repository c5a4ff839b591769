import importlib.util
import shutil
import subprocess
from pathlib import Path

import pytest
from cuda_projects import CASES, TORCH, places, scan_text, write_files

SAMPLE = (CASES / "fixes" / "layouts.cu").read_text()
CHECK = "C10_CUDA_KERNEL_LAUNCH_CHECK();"
LAUNCH = "k<<<1, 1, 0, s>>>();"
ON_0 = f"{TORCH}void f() {{ k<<<1, 1>>>(); {CHECK} }}\n"


def fixed(folder, content):
    scan = scan_text(folder, content)
    return scan.fixed(scan.fixes_for(scan.findings))


def test_every_layout_is_fixed_and_then_scans_clean(tmp_path):
    result = fixed(tmp_path, SAMPLE)
    assert result == (CASES / "fixes" / "layouts.fixed").read_text()
    again = scan_text(tmp_path, result)
    assert (again.findings, again.skipped) == ([], [])


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_fixed_layouts_compile(tmp_path):
    include = Path(importlib.util.find_spec("torch").origin).parent / "include"
    write_files(tmp_path, {"fixed.cu": fixed(tmp_path, SAMPLE)})
    # The definition stands in for a header that torch's CPU build lacks.
    options = ["-std=c++20", "-w", "--cuda", f"-I{include}", "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE"]
    done = subprocess.run(["nvcc", *options, "fixed.cu"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", ["statuses.cu", "control.cu", "indirection.cu", "default_streams.cu"])
def test_a_second_fix_changes_nothing(tmp_path, name):
    shutil.copytree(CASES / "idioms", tmp_path, dirs_exist_ok=True)
    before = scan_text(tmp_path, TORCH + (tmp_path / name).read_text().replace("static void", "void"))
    (tmp_path / name).unlink()
    once = fixed(tmp_path, before.file.text.content)
    after = scan_text(tmp_path, once)
    assert len(after.findings) < len(before.findings)
    assert (after.fixes, after.skipped, after.launches) == ({}, [], before.launches)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (f"void f() {{ {LAUNCH} }}", "no PyTorch header"),
        (f"#include <torch/csrc/stable/ops.h>\nvoid f() {{ {LAUNCH} }}", "stable ABI"),
        (f"#ifdef WITH_TORCH\n{TORCH}#endif\nvoid f() {{ {LAUNCH} }}", "only in some builds"),
        (f"void f() {{ {LAUNCH} }}\n{TORCH}", "only after the launch"),
        (f"{TORCH}__global__ void f() {{ {LAUNCH} }}", "device code"),
        (f"{TORCH}#define M {LAUNCH}\n__device__ void f() {{ M }}", "device code"),
        (f"{TORCH}void f() noexcept {{ {LAUNCH} }}", "must not"),
        (f"{TORCH}void f() {{ {LAUNCH} }}\nvoid g() {{ f(); }}\nA::~A() {{ g(); }}", "`~A` must not"),
        (f"{TORCH}void f() {{\n#pragma omp parallel for\nfor (;x;) {{ {LAUNCH} }} }}", "OpenMP"),
        (f'{TORCH}#define ALL _Pragma("omp parallel")\nvoid f() {{ ALL {{ {LAUNCH} }} }}', "OpenMP"),
        (f"{TORCH}void f() {{ {LAUNCH} }}\nvoid g() {{\n#pragma omp parallel\nf(); }}", "`g` uses OpenMP"),
        (f"{TORCH}void f() {{ std::thread([] {{ {LAUNCH} }}).join(); }}", "ends the process"),
        (f"{ON_0}void g() {{\n#pragma omp parallel\nf(); }}", "current stream of its own"),
        (f"{ON_0}void g() {{ f(); cudaFreeAsync(a, 0); }}", "cudaFreeAsync"),
        (f"{ON_0}void g() {{ f(); cudaEventRecord(done); }}", "cudaEventRecord"),
        (f"{ON_0}void g() {{ f(); cublasSgemm(handle, a); }}", "cublasSgemm"),
        (
            f"{ON_0}void g(cudaStream_t stream) {{ f(); cudaMemsetAsync(a, 0, 4, stream); }}",
            "cudaMemsetAsync",
        ),
        (f"{ON_0}void g(cudaStream_t s) {{ f(); {LAUNCH} {CHECK} }}", "another stream"),
        (f"{ON_0}void g() {{ at::cuda::CUDAStreamGuard guard(side); f(); }}", "CUDAStreamGuard"),
        (
            f"{ON_0}void a() {{ cudaMemset(p, 0, 4); }} void b() {{ a(); }}"
            f"void g() {{ f(); }} void h() {{ b(); g(); }}",
            "`a` also uses cudaMemset",
        ),
        (
            f"{ON_0}void g() {{ k<<<2, 1>>>(); {CHECK} }} // gpucheck: ignore\nvoid h() {{ f(); g(); }}",
            "line 3",
        ),
        (f"{TORCH}A::~A() {{ {LAUNCH} }}", "must not"),
        (f"{TORCH}void f() {{ cuLaunchKernel(k, 1, 1, 1, 1, 1, 1, 0, s, a, 0); }}", "driver API"),
        (f"{TORCH}void f() {{ return {LAUNCH} }}", "not a whole statement"),
        (f"{TORCH}void f() {{ x ? g() : {LAUNCH} }}", "not a whole statement"),
        (f"{TORCH}void f() {{ if (x) g(), {LAUNCH} else g(); }}", "not a whole statement"),
        (f"{TORCH}void f() {{ TIMED({LAUNCH[:-1]}); }}", "not a whole statement"),
        (f"{TORCH}#define M {LAUNCH[:-1]}\n", "not a whole statement"),
        (f"{TORCH}void f() {{ k<<<1, 1, 0, s>>>(\n#if A\n1\n#endif\n); }}", "#if runs through"),
        (f"{TORCH}#define {CHECK[:-1]}\nvoid f() {{ {LAUNCH} {CHECK} }}", "does not check"),
        (f"{TORCH}void f() {{ cudaStream_t s = 0; {LAUNCH} {CHECK} }}", "held in a variable"),
        (f"{TORCH}void f() {{ k<<<1, 1>>>(); {CHECK} cudaMemcpy(a, b, 4, kind); }}", "cudaMemcpy"),
        (f"{TORCH}void f() {{ cudaMemsetAsync(a, 0, 4); k<<<1, 1>>>(); {CHECK} }}", "cudaMemsetAsync"),
        (f"{TORCH}void f() {{ k<<<1, 1>>>(); {CHECK} cudaStreamSynchronize(0); }}", "cudaStreamSynchronize"),
        (f"{TORCH}void f() {{ k<<<1, 1>>>(); {CHECK} thrust::sort(a, b); }}", "Thrust"),
        (
            f"{TORCH}void f() {{ k<<<1, 1>>>(); {CHECK} }}\nvoid g() {{ cudaMemset(a, 0, 4); f(); }}",
            "`g` also",
        ),
        (
            f"{TORCH}void f() {{\nk<<<1, 1>>>(); {CHECK}\nk<<<2, 1>>>(); {CHECK} // gpucheck: ignore\n}}",
            "line 4",
        ),
    ],
)
def test_where_no_fix_is_safe_the_finding_says_why(tmp_path, source, reason):
    scan = scan_text(tmp_path, source)
    assert len(places(scan)) == 1
    assert reason in scan.findings[0].fix.partition("No automatic fix is safe")[2]
    assert scan.fixes == {}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ('#include "in_view.h"\n', '#include "in_view.h"\n'),
        ('#include "debug.h"\n', '#include "debug.h"\n#include <c10/cuda/CUDAException.h>\n'),
        (
            "#ifndef OP\n#define OP\n#include <ATen/ATen.h> /* a\nb */\n#endif\n",
            "#ifndef OP\n#define OP\n#include <ATen/ATen.h> /* a\nb */\n"
            "#include <c10/cuda/CUDAException.h>\n#endif\n",
        ),
        (
            f'{TORCH}namespace a {{\n#include "debug.h"\n}}\n',
            f'{TORCH}#include <c10/cuda/CUDAException.h>\nnamespace a {{\n#include "debug.h"\n}}\n',
        ),
    ],
)
def test_an_include_is_added_unless_every_build_has_it(tmp_path, before, after):
    header = "#include <c10/cuda/CUDAException.h>\n"
    write_files(tmp_path, {"in_view.h": header, "debug.h": f"{TORCH}#ifdef DEBUG\n{header}#endif\n"})
    assert fixed(tmp_path, f"{before}void f() {{ {LAUNCH} }}") == f"{after}void f() {{ {LAUNCH} {CHECK} }}"


def test_hip_sources_get_the_hip_spelling(tmp_path):
    result = fixed(
        tmp_path, "#include <ATen/hip/HIPContext.h>\nvoid f() { hipLaunchKernelGGL(k, 1, 1, 0, s); }"
    )
    assert "#include <c10/hip/HIPException.h>\n" in result
    assert result.endswith("s); C10_HIP_KERNEL_LAUNCH_CHECK(); }")


def test_a_copy_on_the_current_stream_does_not_stop_the_stream_fix(tmp_path):
    current = "auto stream = at::cuda::getCurrentCUDAStream();"
    source = f"{TORCH}void f() {{ {current} cudaMemsetAsync(a, 0, 4, stream); k<<<1, 1>>>(); {CHECK} }}"
    assert "<<<1, 1, 0, c10::cuda::getCurrentCUDAStream()>>>" in fixed(tmp_path, source)


def test_a_function_changes_stream_as_a_whole_or_not_at_all(tmp_path):
    scan = scan_text(tmp_path, f"{TORCH}void f() {{\nk<<<1, 1>>>(); {CHECK}\nk<<<2, 1>>>(); {CHECK}\n}}")
    assert len(scan.fixes_for(scan.findings)) == 2
    assert scan.fixes_for(scan.findings[:1]) == []


@pytest.mark.parametrize(
    ("work", "reason"), [("cudaMemset(a, 0, 4);", "cudaMemset"), ("k<<<1, 1>>>();", "other.cu")]
)
def test_work_on_stream_0_in_another_file_stops_the_stream_fix(tmp_path, work, reason):
    write_files(tmp_path, {"other.cu": f"void other() {{ {work} }}"})
    scan = scan_text(tmp_path, f"{ON_0}void other();\nvoid g() {{ f(); other(); }}")
    assert scan.fixes == {} and reason in scan.findings[0].fix


def test_a_binding_does_not_tie_its_functions_together(tmp_path):
    binding = 'void g() { cudaMemset(a, 0, 4); }\nPYBIND11_MODULE(ops, m) { m.def("f", &f); m.def("g", &g); }'
    assert "getCurrentCUDAStream" in fixed(tmp_path, ON_0 + binding)
