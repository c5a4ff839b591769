// Launches in every position that a fix must cope with. layouts.fixed is the result.
#include <c10/core/ScalarType.h>
#include <cstdio>

__global__ void k(int n) {}
template <typename T, int N> __global__ void tiled(T* out) {}

void plain(cudaStream_t s) {
  k<<<1, 32, 0, s>>>(1);  // A comment stays with its line.
  tiled<float, 2>
      <<<1, 32, 0, s>>>(
          nullptr);
}

void one_line(cudaStream_t s) { k<<<1, 32, 0, s>>>(1); k<<<1, 32, 0, s>>>(2); }

void arms(int n, cudaStream_t s) {
  if (n == 1)  // A comment after the head.
    k<<<1, 32, 0, s>>>(1);
  else if (n == 2 ||
           n == 3)
    k<<<1, 32, 0, s>>>(2);
  else
    k<<<1, 32, 0, s>>>(3);
  if (n) k<<<1, 32, 0, s>>>(4); else k<<<1, 32, 0, s>>>(5);
}

void loops(int n, cudaStream_t s) {
	for (int i = 0; i < n; ++i)
		if (i)
			k<<<1, 32, 0, s>>>(i);
	do k<<<1, 32, 0, s>>>(n); while (n--);
}

void labels(int n, cudaStream_t s) {
  switch (n) {
    case 1: k<<<1, 32, 0, s>>>(1); break;
    default:
      k<<<1, 32, 0, s>>>(2); /* A comment that
                                goes on. */
  }
}

void conditional(int n, cudaStream_t s) {
  if (n)
#ifdef WIDE
    k<<<1, 64, 0, s>>>(1);
#else
    k<<<1, 32, 0, s>>>(1);
#endif
  else
    puts("empty");
}

#define WHOLE(n) k<<<n, 32, 0, s>>>(n);
#define CASE(n)                \
  case n:                      \
    k<<<n, 32, 0, s>>>(n);     \
    break;
#define LAST(n)                \
  puts("last");                \
  k<<<n, 32, 0, s>>>(n);
#define COMMENTED(n)           \
  puts("last");                \
  k<<<n, 32, 0, s>>>(n);  // No backslash can follow this.
#define ARMS(n)                \
  if (n)                       \
    k<<<n, 32, 0, s>>>(n);     \
  else                         \
    k<<<1, 32, 0, s>>>(n);
#define FOR_TYPE(T, ...) { using scalar_t = T; __VA_ARGS__ }

void whole(int n, cudaStream_t s) { if (n) WHOLE(1) else WHOLE(2) }
void cases(int n, cudaStream_t s) { switch (n) { CASE(1) CASE(2) } }
void last(cudaStream_t s) { LAST(1) }
void commented(cudaStream_t s) { COMMENTED(1) }
void macro_arms(int n, cudaStream_t s) { ARMS(n) }
void argument(cudaStream_t s) { FOR_TYPE(float, tiled<scalar_t, 1><<<1, 32, 0, s>>>(nullptr);) }

void lambda(cudaStream_t s) {
  auto start = [&] {
    k<<<1, 32, 0, s>>>(1);
  };
  start();
}

void streams(int n, void** arguments) {
  k<<<1, 32>>>(1);
  k<<<dim3{1,2},32,sizeof(int)>>>(1);
  k << <1, 32, 0, (cudaStream_t)0 >> > (1);
  k<<<1, ' '>>>(1);
  (void)cudaLaunchKernel((void*)k, 1, 32, arguments, 0, nullptr);
  cudaLaunchKernel(k, 1, 32, arguments);
}
