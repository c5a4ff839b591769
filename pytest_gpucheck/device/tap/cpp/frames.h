// Reads the calling thread's Python frames without the GIL.
//
// Only a thread itself changes its frames, and they keep their code objects alive. Taking the GIL
// instead would deadlock with callers that hold a lock of torch's.
#pragma once
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

struct PythonFrame {
  const void* code;  // Null for a frame of the interpreter's own.
  const void* file;
  const void* function;
  const void* line_table;
  int first_line;
  int offset;
};

const void* innermost_frame(void);
// Returns the calling frame.
const void* read_frame(const void* frame, struct PythonFrame* out);
int line_of(const struct PythonFrame* frame);
size_t copy_text(const void* text, wchar_t* out, size_t capacity);

#ifdef __cplusplus
}
#endif
