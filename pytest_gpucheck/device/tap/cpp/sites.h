// A site is a few frames of the user's Python stack, interned as a small number. Site 0 has none.
#pragma once

namespace gpucheck {

int current_site();

// Whether the Python code that has started since `frame` is a hook of the program's, such as one for
// saved tensors, and not a kernel of ours that stands in for the operator.
bool hook_started_since(const void* frame);

// 0 for the main thread, -1 for a thread of the autograd engine.
int current_thread();

}  // namespace gpucheck
