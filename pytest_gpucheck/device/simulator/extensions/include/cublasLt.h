// For a toolkit without cuBLAS: the names that torch's own headers mention. It comes last on the search path.
#pragma once
#if __has_include_next(<cublasLt.h>)
#include_next <cublasLt.h>
#else
typedef struct cublasLtContext* cublasLtHandle_t;
#endif
