// For a toolkit without cuSOLVER: the names that torch's own headers mention. It comes last on the search path.
#pragma once
#if __has_include_next(<cusolver_common.h>)
#include_next <cusolver_common.h>
#else
typedef enum { CUSOLVER_STATUS_SUCCESS = 0 } cusolverStatus_t;
#endif
