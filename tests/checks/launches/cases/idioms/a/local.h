#define AFTER() raise_on(cudaGetLastError())
