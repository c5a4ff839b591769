// For a report on tensors from two devices. The tap knows where device memory was allocated; this adds the host's.
#pragma once
#include <ATen/core/function_schema.h>
#include <ATen/core/stack.h>

namespace simulator::origins {

void allocated_on_host(const void* start);
void refused(const c10::FunctionSchema& schema, const torch::jit::Stack& arguments, const char* error);

}  // namespace simulator::origins
