// For a toolkit without cuSOLVER: the names that torch's own headers mention. It comes last on the search path.
#pragma once
#if __has_include_next(<cusolverDn.h>)
#include_next <cusolverDn.h>
#else
#include <cusolver_common.h>

typedef struct cusolverDnContext* cusolverDnHandle_t;
#endif
