// What a kernel prints, with printf or by failing an assertion.
#pragma once
#include <string>

#include "addresses.h"

namespace ptx {

// The operands are the result, the format and the address of the arguments.
void print(const Step& step, Addresses& addresses, std::string& output);

// The operands are the condition's text, the file, the line and the function.
std::string failed_assertion(const Step& step, Addresses& addresses);

}  // namespace ptx
