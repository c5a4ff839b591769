// Calls into Python from the middle of an operator.
#pragma once
#include <Python.h>

namespace numerics {

// Holds the GIL, and sets aside an exception that is on its way through torch.
struct Python {
  PyGILState_STATE state = PyGILState_Ensure();
  PyObject *type, *value, *traceback;
  Python() { PyErr_Fetch(&type, &value, &traceback); }
  ~Python() {
    PyErr_Restore(type, value, traceback);
    PyGILState_Release(state);
  }
};

inline int raise_again(void* error) {
  PyErr_SetObject(PyExceptionInstance_Class(static_cast<PyObject*>(error)), static_cast<PyObject*>(error));
  Py_DECREF(static_cast<PyObject*>(error));
  return -1;
}

// Our functions catch their own faults. What is left, such as Ctrl-C or a timeout, belongs to the test.
inline bool succeeded(PyObject* result) {
  if (result) {
    const bool value = result != Py_False;
    Py_DECREF(result);
    return value;
  }
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  PyErr_NormalizeException(&type, &error, &traceback);
  Py_XDECREF(type);
  Py_XDECREF(traceback);
  Py_AddPendingCall(raise_again, error);
  return false;
}

}  // namespace numerics
