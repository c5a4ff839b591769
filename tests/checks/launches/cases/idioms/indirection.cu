// Launches in lambdas, helpers, classes and macros.
#include "ops/common.cuh"

void named_lambda() { auto go = [&](int n) { k<<<n, 1>>>(); }; go(1); settle(); }
void lambda_unchecked() { auto go = [&] { k<<<1, 1>>>(); }; settle(); go(); }  // expect: unchecked-launch
void lambda_twice() { auto go = [&] { k<<<1, 1>>>(); }; go(); go(); settle(); }  // expect: unchecked-launch
void lambda_in_arms(int n) { auto go = [&](auto t) -> void { k<<<1, 1>>>(); }; if (n) go(1); else go(2.); settle(); }
void lambda_handed_on() { auto go = [&] { k<<<1, 1>>>(); }; AT_DISPATCH_ALL_TYPES(t, "k", go); settle(); }
void lambda_template() { auto go = [&]<typename T>() { k<T><<<1, 1>>>(); }; go.template operator()<int>(); settle(); }
void checking_lambda() { auto verify = [] { gpuErrchk(cudaGetLastError()); }; k<<<1, 1>>>(); verify(); }
void lambda_never_called() { k<<<1, 1>>>(); auto verify = [] { settle(); }; }  // expect: unchecked-launch
void called_at_once() { [&] { k<<<1, 1>>>(); }(); settle(); }
void wrapper_checks() { checked([&] { k<<<1, 1>>>(); }); }
void wrapper_does_not() { timed([&] { k<<<1, 1>>>(); }); }  // expect: unchecked-launch
void unknown_wrapper() { LAUNCH_AND_CHECK(k<<<1, 1>>>()); }
void unknown_wrapper_does_not() { PROFILE(k<<<1, 1>>>()); }  // expect: unchecked-launch
void nested_switches(bool b) { BOOL_SWITCH(b, A, [&] { BOOL_SWITCH(b, B, [&] { k<A, B><<<1, 1>>>(); }); }); settle(); }
void checked_inside(bool b) { BOOL_SWITCH(b, A, [&] { k<A><<<1, 1>>>(); settle(); }); }
void bare_statements() { DISPATCH(t, 0, "k", using U = scalar_t; if (n) a<U><<<1, 1>>>(); else b<<<1, 1>>>();) settle(); }
void block_argument() { DISPATCH(t, T, { k<T><<<1, 1>>>(); }) settle(); }
void either_lambda(bool b) { choose(b, [&] { a<<<1, 1>>>(); }, [&] { c<<<1, 1>>>(); }); settle(); }
void loop_macro() { FOR_EACH_DEVICE(d) { k<<<1, 1>>>(); } settle(); }
void through_a_table(int i) { table[i]<<<1, 1>>>(); (*pointer)<<<1, 1>>>(); settle(); }  // expect: unchecked-launch
void nested_templates() { k<Pair<int, Box<int>>><<<cast<Box<Box<int>>>(n), size<Box<int>>>>>(x); settle(); }

void cases() {
  AT_DISPATCH_SWITCH(t, "k",
      AT_DISPATCH_CASE(kFloat, [&] { a<<<1, 1>>>(); })
      AT_DISPATCH_CASE_REDUCED_FLOATING_TYPES([&] { b<<<1, 1>>>(); }));
  settle();
}

void two_dispatches() {
  AT_DISPATCH_ALL_TYPES(t, "a", [&] { a<<<1, 1>>>(); });  // expect: unchecked-launch
  AT_DISPATCH_ALL_TYPES(t, "b", [&] { b<<<1, 1>>>(); });
  settle();
}

namespace {
template <typename T, std::enable_if_t<(sizeof(T) < 8), int> = 0>
void inner(T* x, std::pair<int, int> size = {}) { k<<<1, 1>>>(x); }
void middle(float* x) { inner<float>(x); }
}  // namespace
void outer(float* x) { middle(x); settle(); }

static void one_caller_forgets() { k<<<1, 1>>>(); }  // expect: unchecked-launch
void remembers() { one_caller_forgets(); settle(); }
void forgets() { one_caller_forgets(); }

static void first_half() { a<<<1, 1>>>(); }  // expect: unchecked-launch
static void second_half() { b<<<1, 1>>>(); }
void halves() { first_half(); second_half(); settle(); }

static void by_width(int w) { if (w == 1) a<<<1, 1>>>(); else b<<<1, 1>>>(); }
void in_a_loop(int n) { while (n--) by_width(n); settle(); }

static void recursive(int n) { if (n) recursive(n / 2); else k<<<1, 1>>>(); }
void starts_recursion() { recursive(8); settle(); }
void only_calls_itself(int n) { if (n) only_calls_itself(n / 2); else k<<<1, 1>>>(); }  // expect: unchecked-launch

static void overloaded(int n) { k<<<n, 1>>>(); }
void overloaded(int n, int m) { overloaded(n * m); settle(); }
void uses_the_other_overload() { overloaded(1, 2); }

template <int N> static void by_pointer() { k<<<N, 1>>>(); }
void picks(int n) { auto go = n ? &by_pointer<1> : &by_pointer<2>; go(); settle(); }

static void resize(int n) { k<<<n, 1>>>(); }
void namesakes(std::vector<int>& v) { resize(1); v.resize(2); settle(); v.resize(3); }

class Plan : public Base<int> {
 public:
  Plan(int n) : size_{n}, rows_(n) { k<<<1, 1>>>(); settle(); }
  void run() const override { start(); finish(); }
  void lose() { k<<<1, 1>>>(); }  // expect: unchecked-launch
  bool operator==(const Plan&) const = default;

 private:
  void start() const;
  void finish() const { gpuErrchk(cudaGetLastError()); }
};
void Plan::start() const { k<<<1, 1>>>(); }

template <typename T> struct Fill { void operator()(T* x) const { k<<<1, 1>>>(x); } };
void temporary(float* x) { Fill<float>()(x); settle(); Fill<float>{}(x); settle(); }
void variable(float* x) { Fill<float> fill; fill(x); settle(); }

#define CONFIGURED(n) <<<n, 32>>>
void chevrons_from_a_macro() { k CONFIGURED(4)(x); settle(); }

#define STEP(n) k<<<n, 1>>>()
#define TWO_WAYS(b) if (b) { STEP(1); } else { STEP(2); }
void nested_macros(bool b) { TWO_WAYS(b) settle(); }

#define BACK_TO_BACK(n) k<<<n, 1>>>()  // expect: unchecked-launch
void twice() { BACK_TO_BACK(1); BACK_TO_BACK(2); settle(); }

#define WIDTHS(X) X(1) X(2) X(4)
#define WIDTH_CASE(n) case n: k<n><<<1, 1>>>(); break;
void listed(int n) { switch (n) { WIDTHS(WIDTH_CASE) } settle(); }

#define RETURNS_EARLY(n) if (w == n) { k<n><<<1, 1>>>(); return; }  // expect: unchecked-launch
void skips_the_check(int w) { RETURNS_EARLY(1) RETURNS_EARLY(2) settle(); }

void redefined_first() {
#define GO k<<<1, 1>>>()
  GO;
  settle();
#undef GO
}
void redefined_second() {
#define GO k<<<2, 1>>>(); settle()
  GO;
#undef GO
}

#define DEFINE_CHECKED(name) void name(int n) { if (!n) return; k<<<n, 1>>>(); settle(); }
DEFINE_CHECKED(one)
DEFINE_CHECKED(two)
#define DEFINE_BARE(name) void name(int n) { k<<<n, 1>>>(); }  // expect: unchecked-launch
DEFINE_BARE(three)
DEFINE_CHECKED(four)
#define DEFINE_HELPER(name) static void start_##name(int n) { k<<<n, 1>>>(); }
DEFINE_HELPER(five)
void uses_five() { start_five(1); settle(); }

template <typename T> void instantiated(T* x) { k<<<1, 1>>>(x); }
#define INSTANTIATE(T) template void instantiated<T>(T*);
INSTANTIATE(float)
template void instantiated(double*);
#define WRAP(T) void wrap_##T(T* x) { instantiated(x); settle(); }
WRAP(int)

__global__ void __launch_bounds__(32) parent() { child<<<1, 1>>>(); }  // expect: unchecked-launch
TEST(Suite, Name) { k<<<1, 1>>>(); ASSERT_EQ(cudaGetLastError(), cudaSuccess); }
TEST(Suite, Other) { k<<<1, 1>>>(); }  // expect: unchecked-launch
auto at_file_scope = [](int n) { k<<<n, 1>>>(); };
extern "C" { void exported() { at_file_scope(1); settle(); } }

template <int N> struct Policy { static void apply(int n) { k<N><<<n, 1>>>(); } };
void with_policy(int n) { dispatch_width<Policy, 1, 8>(n); settle(); }
struct Derived : Layer { void propagate(int n) override { k<<<n, 1>>>(); } };
struct Index { void query() { k<<<1, 1>>>(); } void search() { query(); settle(); } };
float Computer::distance() { return dot(query, other); }
struct Scoped { Scoped(int n) { k<<<n, 1>>>(); } };
void constructs() { Scoped scoped(1); settle(); }
void callback(void (*second_half)()) { k<<<1, 1>>>(); second_half(); settle(); }
