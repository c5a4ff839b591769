// Remembers the Python frames that made each autograd node, for a birth in backward. Needs the GIL.
#pragma once
#include <Python.h>
#include <frameobject.h>

#include <cstdint>
#include <unordered_map>
#include <utility>
#include <vector>

namespace numerics {

class Origins {
 public:
  PyObject* module_call = nullptr;  // The code that every call of a module runs, with the module as `self`.
  PyObject* test_call = nullptr;    // The code at which to stop: further out, all frames are the runner's.

  // The nodes with sequence numbers from `first` up to `end` were made by the running Python code.
  void record(uint64_t thread, uint64_t first, uint64_t end) {
    Origin& origin = ring_[next_++ % ring_.size()];
    Origin replaced = std::exchange(origin, Origin{thread, first, end});
    auto* frame = reinterpret_cast<PyFrameObject*>(Py_XNewRef(PyEval_GetFrame()));
    while (frame && origin.frames.size() < kMaxFrames) {
      auto* code = reinterpret_cast<PyObject*>(PyFrame_GetCode(frame));
      origin.frames.push_back({code, instruction(frame), code == module_call ? weak_self(frame) : nullptr});
      Py_SETREF(frame, code == test_call ? nullptr : PyFrame_GetBack(frame));
    }
    Py_XDECREF(frame);
    release(replaced);
  }

  // A list of (code, instruction offset, weak reference to a module or None), innermost first.
  PyObject* find(uint64_t thread, uint64_t sequence) const {
    PyObject* frames = PyList_New(0);
    for (size_t age = 1; frames && age <= std::min(next_, ring_.size()); age++) {
      const Origin& origin = ring_[(next_ - age) % ring_.size()];
      if ((thread && origin.thread != thread) || sequence < origin.first || sequence >= origin.end) continue;
      for (auto [code, offset, module] : origin.frames) {
        PyObject* item = Py_BuildValue("OiO", code, offset, module ? module : Py_None);
        if (item) PyList_Append(frames, item);
        Py_XDECREF(item);
      }
      break;
    }
    return frames;
  }

 private:
  static constexpr size_t kMaxFrames = 128;

  struct Frame {
    PyObject* code;
    int offset;
    PyObject* module;
  };
  struct Origin {
    uint64_t thread = 0, first = 0, end = 0;
    std::vector<Frame> frames;
  };

  static int instruction(PyFrameObject* frame) {
#if PY_VERSION_HEX >= 0x030B0000
    return PyFrame_GetLasti(frame);
#else
    return frame->f_lasti * 2;
#endif
  }

  static PyObject* weak_self(PyFrameObject* frame) {
    PyObject* locals = PyObject_GetAttrString(reinterpret_cast<PyObject*>(frame), "f_locals");
    PyObject* self = locals ? PyMapping_GetItemString(locals, "self") : nullptr;
    PyObject* weak = self ? PyWeakref_NewRef(self, nullptr) : nullptr;
    Py_XDECREF(locals);
    Py_XDECREF(self);
    if (!weak) PyErr_Clear();
    return weak;
  }

  static void release(Origin& origin) {
    for (auto [code, _, module] : origin.frames) {
      Py_DECREF(code);
      Py_XDECREF(module);
    }
  }

  std::vector<Origin> ring_{1 << 15};
  size_t next_ = 0;
};

}  // namespace numerics
