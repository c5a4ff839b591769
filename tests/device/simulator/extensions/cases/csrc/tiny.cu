__global__ void set_kernel(float* x) { *x = 5; }
extern "C" int set(float* x) {
  set_kernel<<<1, 1>>>(x);
  return cudaGetLastError();
}
