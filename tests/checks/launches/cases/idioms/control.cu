// Paths between a launch and its check.
#include <ops/common.cuh>

void cleanup_label(int n) {
  k<<<1, 1>>>();
  if (n) goto done;
  work();
done:
  settle();
}

void goto_past_the_check(int n) {
  k<<<1, 1>>>();  // expect: unchecked-launch
  if (n) goto done;
  settle();
done:
  release();
}

void retry() {
again:
  k<<<1, 1>>>();
  if (more()) goto again;
  settle();
}

void continue_reaches_the_end(int n) {
  for (int i = 0; i < n; ++i) {
    k<<<1, 1>>>();  // expect: unchecked-launch
    if (i & 1) continue;
    settle();
  }
}

void next_round(int n) {
  for (int i : rows) {
    a<<<1, 1>>>();
    settle();
    b<<<1, 1>>>();  // expect: unchecked-launch
  }
  settle();
}

void loop_may_not_run(int n) { k<<<1, 1>>>(); while (n--) settle(); }  // expect: unchecked-launch
void loop_runs_once(int n) { k<<<1, 1>>>(); do { settle(); } while (n--); }
void endless() { k<<<1, 1>>>(); for (;;) { settle(); if (done()) break; } }
void single_pass(int n) { do { a<<<1, 1>>>(); settle(); b<<<1, 1>>>(); } while (0); settle(); }
void arms_in_a_loop(int n) { while (n--) { if (n & 1) a<<<1, 1>>>(); else b<<<1, 1>>>(); } settle(); }
void two_loops(int n) { while (n--) a<<<1, 1>>>(); while (n++) b<<<1, 1>>>(); settle(); }  // expect: unchecked-launch
void choice(int n) { n ? a<<<1, 1>>>() : b<<<1, 1>>>(); settle(); }
void chain(int n) { if (n == 1) a<<<1, 1>>>(); else if (n == 2) b<<<1, 1>>>(); else FAIL("n"); settle(); }
void failing_arm(int n) { k<<<1, 1>>>(); if (n) settle(); else FAIL("n"); }
void may_not_fail(int n) { k<<<1, 1>>>(); REQUIRE(n); }  // expect: unchecked-launch
void torch_failure(int n) { k<<<1, 1>>>(); if (n) { TORCH_CHECK(false, "n"); return; } settle(); }
void torch_condition(int n) { k<<<1, 1>>>(); TORCH_CHECK(n, "n"); }  // expect: unchecked-launch
void exits(int n) { k<<<1, 1>>>(); if (n) { std::exit(1); return; } settle(); }
void likely(int n) { k<<<1, 1>>>(); if (n) [[likely]] { settle(); } else [[unlikely]] { settle(); } }
void dangling_else(int n) { k<<<1, 1>>>(); if (n) if (n > 1) settle(); else settle(); }  // expect: unchecked-launch
void tried() { k<<<1, 1>>>(); try { settle(); } catch (const std::exception& e) { log(e); } }
void in_handler() { try { work(); } catch (...) { k<<<1, 1>>>(); } }  // expect: unchecked-launch

void conditional_then_certain(int n) {
  if (n) a<<<1, 1>>>();  // expect: unchecked-launch
  b<<<1, 1>>>();
  settle();
}

void certain_then_conditional(int n) {
  a<<<1, 1>>>();  // expect: unchecked-launch
  if (n) b<<<1, 1>>>();
  settle();
}

void both_within_one_branch(int n) {
  if (n) {
    a<<<1, 1>>>();  // expect: unchecked-launch
    if (n > 1) b<<<1, 1>>>();
  }
  settle();
}

template <int N> void at_compile_time() {
  k<<<1, 1>>>();  // expect: unchecked-launch
  if constexpr (N > 1) settle();
}

void no_default(Mode mode) {
  k<<<1, 1>>>();  // expect: unchecked-launch
  switch (mode) {
    case Mode::A: settle(); break;
    case Mode::B: { settle(); } break;
  }
}

void with_default(Mode mode) {
  k<<<1, 1>>>();
  switch (mode) {
    case Mode::A: [[fallthrough]];
    case Mode::B: settle(); return;
    default: AT_ERROR("mode");
  }
}

void break_leaves_only_the_switch(int n) {
  for (;;) {
    switch (n) { case 0: a<<<1, 1>>>(); break; case 1: b<<<1, 1>>>(); break; }
    settle();
    return;
  }
}

void either_platform() {
#if defined(USE_ROCM)
  hipLaunchKernelGGL(k, 1, 1, 0, s);
#elif CUDA_VERSION > 12000
  k<<<2, 1>>>();
#else
  k<<<1, 1>>>();
#endif
  settle();
}

void check_for_each_platform() {
  k<<<1, 1>>>();
#ifdef USE_ROCM
  C10_HIP_KERNEL_LAUNCH_CHECK();
#else
  C10_CUDA_KERNEL_LAUNCH_CHECK();
#endif
}

void same_condition_twice() {
#ifdef WITH_BF16
  k<<<1, 1>>>();
#endif
  work();
#if defined(WITH_BF16)
  settle();
#endif
}

void dead_code() {
#if 1
  k<<<1, 1>>>();
#else
  it's not even C++ {{ k<<<1, 1>>>();
#endif
#if 0
#if A
  k<<<1, 1>>>();
#endif
#elif 0
  k<<<1, 1>>>();
#endif
  settle();
}

void dead_check() {
  k<<<1, 1>>>();  // expect: unchecked-launch
#if 0
  settle();
#endif
}

void optional_arm(int n) {
  if (n == 1) {
    a<<<1, 1>>>();
#ifdef WITH_BF16
  } else if (n == 2) {
    b<<<1, 1>>>();
#endif
  }
#ifdef WITH_FP8
  else if (n == 3) c<<<1, 1>>>();
#endif
  settle();
}

#ifdef OLD
void two_heads(int n) {
#else
void two_heads(long n) {
#endif
  k<<<1, 1>>>(n,  // expect: unchecked-launch
#ifdef OLD
              0
#else
              0L
#endif
  );
}

void pragmas(int n) {
#pragma unroll
  for (int i = 0; i < 2; ++i) k<<<1, 1>>>();
  _Pragma("nv_diag_suppress 177") settle();
}
