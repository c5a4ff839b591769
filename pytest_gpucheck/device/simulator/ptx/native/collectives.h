// Instructions in which the lanes of a warp trade values.
#pragma once
#include "findings.h"

namespace ptx {

// The lanes that take part, in groups by the instruction that they are at. Usually there is one group.
using Meeting = std::span<const Step>;

// The operands are the result, whether its source was in range, the value, the source, its limits and the mask.
void shuffle(Meeting meeting, Findings& findings);

// The operands are the result, whether all lanes agree, the value and the mask.
void vote(Meeting meeting);

}  // namespace ptx
