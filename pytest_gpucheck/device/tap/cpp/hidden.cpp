#include "log.h"

extern "C" bool tap_is_hidden() { return gpucheck::hidden_depth; }
