// The tensor cores. Lane l holds a part of row l / 4 of each 8 by 8 tile, or of that column for the second factor.
#pragma once
#include "threads.h"

namespace ptx {

// The operands are the results, the two factors and the addends. `number` is the Factor of each, a byte apiece.
void multiply_matrices(const Step& step);

// Of 8 by 8 elements of 16 bits.
void transpose_matrix(void* to, const void* from);

}  // namespace ptx
