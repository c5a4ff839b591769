// Logs what each operator reads and writes, on every thread, with no dispatch mode.
#pragma once
#include <cstdint>

#include "shared.h"

namespace gpucheck {

struct Access;
struct Call;

void start_operators();
void stop_operators();

// Those of the running operator, if there is one: what happens inside it is the operator's doing.
int site_here();
int64_t tick_here();
// For a block that we find only now, which the running operator has made if there is one.
int64_t tick_of_result();

// Logs an access that is made while `call`, which may be null, and those around it are running.
void log_inside(Call* call, const Access& access);
Call* running_call();

void report_free(uintptr_t address);

// A collective runs on the stream that it first makes wait.
void on_stream_wait(int stream);

// What Python knows of the call to torch.distributed that this thread is making.
inline thread_local Hint hint = NO_HINT;

}  // namespace gpucheck
