#pragma once
#include "common.cuh"
#define FROM_A_CYCLE() gpuErrchk(cudaGetLastError())
