#include "ops/common.cuh"
void settle() { gpuErrchk(cudaGetLastError()); }
