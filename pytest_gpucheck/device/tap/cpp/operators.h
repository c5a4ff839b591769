// Logs what each operator reads and writes, on every thread, with no dispatch mode.
#pragma once
#include <cstdint>

#include "shared.h"

namespace gpucheck {

void start_operators();
void stop_operators();

// Those of the running operator, if there is one: what happens inside it is the operator's doing.
int site_here();
int64_t tick_here();

// A collective runs on the stream that it first makes wait.
void on_stream_wait(int stream);

// What Python knows of the call to torch.distributed that this thread is making.
inline thread_local Hint hint = NO_HINT;

}  // namespace gpucheck
