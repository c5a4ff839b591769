#include "../include/ops/common.cuh"
#include "macros.cuh"
void fine() { IN_A_HEADER(1); settle(); }
void lost() { LOST_ELSEWHERE(1); }
