// Uses cudart alone. A function that checks values returns the line of the first one that is wrong, or 0.
#include <cooperative_groups.h>

#include <cassert>
#include <cstring>

#define EXPECT(holds) \
  if (!(holds)) return __LINE__
#define OK(call) EXPECT((call) == cudaSuccess)

__constant__ float factors[2] = {1, 2};
__device__ int launches;

__global__ void scale_kernel(float* x) {
  x[threadIdx.x] *= factors[1];
  if (threadIdx.x == 0) ++launches;
}
__global__ void double_kernel(float* x) { x[threadIdx.x] *= 2; }
__global__ void __launch_bounds__(64) staged_kernel(float* x) {
  extern __shared__ float staged[];
  staged[threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  x[threadIdx.x] = staged[0];
}
__global__ void reverse_kernel(float* x) {
  const float own = x[blockIdx.x];
  cooperative_groups::this_grid().sync();
  x[gridDim.x - 1 - blockIdx.x] = own;
}
__global__ void assert_kernel(const float* x) { assert(x[0] < 0); }

void twice(float* x, int n, cudaStream_t stream) { double_kernel<<<1, n, 0, stream>>>(x); }
void insist(const float* x) { assert_kernel<<<1, 1>>>(x); }

int symbols(float* x) {
  float two[2] = {}, three = 3;
  int count = -1;
  OK(cudaMemcpyFromSymbol(two, factors, sizeof two));
  EXPECT(two[0] == 1 && two[1] == 2);
  OK(cudaMemcpyToSymbol(factors, &three, 4, 4));
  EXPECT(cudaMemcpyToSymbol(factors, two, 8, 4) == cudaErrorInvalidValue && cudaGetLastError());
  scale_kernel<<<1, 4>>>(x);
  OK(cudaMemcpyFromSymbol(&count, launches, 4));
  EXPECT(count == 1);
  return 0;
}

int memory(float*) {
  float host[4] = {1, 2, 3, 4}, *device, *pinned;
  OK(cudaMalloc(&device, 16));
  OK(cudaMallocHost(&pinned, 16));
  OK(cudaMemcpy(device, host, 16, cudaMemcpyHostToDevice));
  OK(cudaMemset(device + 1, 0, 4));
  twice(device, 4, nullptr);
  OK(cudaMemcpyAsync(pinned, device, 16, cudaMemcpyDefault));
  OK(cudaStreamSynchronize(nullptr));
  EXPECT(pinned[0] == 2 && pinned[1] == 0 && pinned[3] == 8);
  OK(cudaMemcpy2D(host, 4, device, 8, 4, 2, cudaMemcpyDeviceToHost));
  EXPECT(host[0] == 2 && host[1] == 6 && host[2] == 3);
  cudaPointerAttributes kind;
  EXPECT(!cudaPointerGetAttributes(&kind, device + 1) && kind.type == cudaMemoryTypeDevice);
  EXPECT(!cudaPointerGetAttributes(&kind, pinned) && kind.type == cudaMemoryTypeHost);
  EXPECT(!cudaPointerGetAttributes(&kind, host) && kind.type == cudaMemoryTypeUnregistered);
  EXPECT(cudaMemset(host, 0, 4) == cudaErrorInvalidValue);
  OK(cudaFree(device));
  OK(cudaFreeHost(pinned));
  EXPECT(cudaMalloc(&device, size_t(1) << 50) == cudaErrorMemoryAllocation);
  EXPECT(cudaGetLastError() == cudaErrorMemoryAllocation && !cudaGetLastError());
  return 0;
}

int queries(float*) {
  cudaDeviceProp card;
  cudaFuncAttributes kernel;
  int number;
  OK(cudaGetDeviceProperties(&card, 1));
  EXPECT(strstr(card.name, "A100") && card.major == 8 && card.multiProcessorCount == 108 && card.maxGridSize[2] == 65535);
  EXPECT(card.maxThreadsPerMultiProcessor == 2048 && card.sharedMemPerBlockOptin == 163 << 10);
  EXPECT(card.reservedSharedMemPerBlock == 1024 && sizeof card == 1008);
  EXPECT(!cudaDeviceGetAttribute(&number, cudaDevAttrMaxBlockDimZ, 0) && number == 64);
  EXPECT(!cudaDeviceGetAttribute(&number, cudaDevAttrMultiProcessorCount, 0) && number == 108);
  EXPECT(!cudaFuncGetAttributes(&kernel, staged_kernel) && kernel.ptxVersion == 80 && kernel.maxThreadsPerBlock == 64);
  EXPECT(!cudaOccupancyMaxActiveBlocksPerMultiprocessor(&number, double_kernel, 256, 0) && number == 8);
  EXPECT(cudaSetDevice(2) == cudaErrorInvalidDevice && cudaGetLastError());
  return 0;
}

int configurations(float* x) {
  double_kernel<<<0, 4>>>(x);
  EXPECT(cudaGetLastError() == cudaErrorInvalidConfiguration);
  double_kernel<<<1, dim3(64, 32)>>>(x);
  EXPECT(cudaGetLastError() == cudaErrorInvalidConfiguration);
  staged_kernel<<<1, 128, 512>>>(x);
  EXPECT(cudaGetLastError());
  staged_kernel<<<1, 4, 50 << 10>>>(x);
  EXPECT(cudaGetLastError() == cudaErrorInvalidValue);
  OK(cudaFuncSetAttribute(staged_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, 50 << 10));
  cudaLaunchConfig_t how{dim3(1), dim3(4), 50 << 10};
  OK(cudaLaunchKernelEx(&how, staged_kernel, x));
  return 0;
}

int cooperative(float* x) {
  void* arguments[] = {&x};
  EXPECT(cudaLaunchCooperativeKernel(reverse_kernel, 1 << 20, 1, arguments) == cudaErrorCooperativeLaunchTooLarge);
  EXPECT(cudaGetLastError());
  return cudaLaunchCooperativeKernel(reverse_kernel, 4, 1, arguments);
}

int blocking_stream(float* x) {
  cudaStream_t side;
  OK(cudaStreamCreate(&side));
  twice(x, 4, side);
  OK(cudaStreamDestroy(side));
  return 0;
}

static int on_a_side_stream(float* x, bool joins) {
  cudaStream_t side;
  cudaEvent_t start, end;
  float milliseconds = -1;
  OK(cudaStreamCreateWithFlags(&side, cudaStreamNonBlocking));
  OK(cudaEventCreate(&start));
  OK(cudaEventCreate(&end));
  OK(cudaEventRecord(start));
  OK(cudaStreamWaitEvent(side, start));
  twice(x, 4, side);
  OK(cudaEventRecord(end, side));
  if (joins) OK(cudaStreamWaitEvent(nullptr, end));
  EXPECT(!cudaEventElapsedTime(&milliseconds, start, end) && milliseconds >= 0);
  OK(cudaEventDestroy(start));
  OK(cudaEventDestroy(end));
  return 0;
}
int joined_stream(float* x) { return on_a_side_stream(x, true); }
int abandoned_stream(float* x) { return on_a_side_stream(x, false); }

int managed(float*) {
  float* both;
  OK(cudaMallocManaged(&both, 4));
  *both = 3;
  twice(both, 1, nullptr);
  OK(cudaDeviceSynchronize());
  EXPECT(*both == 6);
  return cudaFree(both);
}

int texture(float*) {
  cudaTextureObject_t made;
  return cudaCreateTextureObject(&made, nullptr, nullptr, nullptr);
}
