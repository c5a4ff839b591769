// Calls from Python to C++. pybind11 would do, but the first run would wait for it to compile.
#pragma once
#include <Python.h>

#include <algorithm>
#include <utility>

#include "errors.h"

namespace simulator::python {

struct Raised {};  // Python's error is set.

inline PyObject* checked(PyObject* object) { return object ? object : throw Raised(); }

struct Owned {
  ~Owned() { Py_DECREF(object); }
  PyObject* object;
};

struct WithGil {
  ~WithGil() { PyGILState_Release(state); }
  PyGILState_STATE state = PyGILState_Ensure();
};

struct WithoutGil {
  ~WithoutGil() noexcept(false) { PyEval_RestoreThread(thread); }  // At exit, this ends a daemon thread by unwinding.
  PyThreadState* thread = PyEval_SaveThread();
};

template <class T>
T from(PyObject* object) {
  T value{};
  if constexpr (std::is_same_v<T, PyObject*>) {
    value = object;
  } else if constexpr (std::is_pointer_v<T>) {
    value = (T)PyCapsule_GetPointer(object, nullptr);
  } else if constexpr (std::is_same_v<T, bool>) {
    value = PyObject_IsTrue(object);
  } else if constexpr (std::is_floating_point_v<T>) {
    value = PyFloat_AsDouble(object);
  } else if constexpr (std::is_integral_v<T>) {
    long long number = PyLong_AsLongLong(object);
    if (!PyErr_Occurred() && !std::in_range<T>(number)) PyErr_Format(PyExc_ValueError, "%lld is out of range", number);
    value = number;
  } else if constexpr (std::is_same_v<T, std::string>) {
    if (const char* text = PyUnicode_AsUTF8(object)) value = text;
  } else if constexpr (std::ranges::range<T>) {
    Owned items{checked(PySequence_Tuple(object))};
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(items.object); i++)
      value.push_back(from<typename T::value_type>(PyTuple_GET_ITEM(items.object, i)));
  } else {
    Owned first{checked(PySequence_GetItem(object, 0))}, second{checked(PySequence_GetItem(object, 1))};
    value = {from<typename T::first_type>(first.object), from<typename T::second_type>(second.object)};
  }
  return PyErr_Occurred() ? throw Raised() : value;
}

// A new reference. A PyObject* must be one already.
template <class T>
PyObject* to(const T& value) {
  if constexpr (std::is_same_v<T, PyObject*>) return checked(value);
  else if constexpr (std::is_same_v<T, bool>) return PyBool_FromLong(value);
  else if constexpr (std::is_floating_point_v<T>) return checked(PyFloat_FromDouble(value));
  else if constexpr (std::is_integral_v<T>) return checked(PyLong_FromLongLong(value));
  else if constexpr (std::is_same_v<T, std::string>) return checked(PyUnicode_FromString(value.c_str()));
  else {
    Owned list{checked(PyList_New(0))};
    for (const auto& item : value) PyList_Append(list.object, Owned{to(item)}.object);
    return Py_NewRef(list.object);
  }
}

// Sets Python's error for the exception that is being handled, as torch does.
inline void translate() {
  auto raise = [](const char* type, const Error& error) {
    Owned torch{checked(PyImport_ImportModule("torch"))};
    PyErr_SetString(Owned{checked(PyObject_GetAttrString(torch.object, type))}.object, error.what_without_backtrace());
  };
  try {
    throw;
  } catch (const Raised&) {
  } catch (const AcceleratorError& error) {
    raise("AcceleratorError", error);
  } catch (const OutOfMemoryError& error) {
    raise("OutOfMemoryError", error);
  } catch (const NotImplementedError& error) {
    PyErr_SetString(PyExc_NotImplementedError, error.what_without_backtrace());
  } catch (const Error& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what_without_backtrace());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
}

template <class Result, class... Parameters, size_t... indices>
PyObject* invoke(Result (*function)(Parameters...), PyObject* arguments, std::index_sequence<indices...>) {
  if (PyTuple_GET_SIZE(arguments) != sizeof...(indices))
    return PyErr_Format(PyExc_TypeError, "expected %d arguments", int(sizeof...(indices)));
  auto call = [&] { return function(from<std::decay_t<Parameters>>(PyTuple_GET_ITEM(arguments, indices))...); };
  if constexpr (std::is_void_v<Result>) return call(), Py_NewRef(Py_None);
  else return to(call());
}

// Functions of one signature share their wrapper, which finds each in `self`.
template <class Result, class... Parameters>
void define(PyObject* module, const char* name, Result (*function)(Parameters...)) {
  auto wrapper = [](PyObject* self, PyObject* arguments) -> PyObject* {
    try {
      return invoke((decltype(function))PyLong_AsVoidPtr(self), arguments, std::index_sequence_for<Parameters...>());
    } catch (...) {
      translate();
      return nullptr;
    }
  };
  PyObject* self = checked(PyLong_FromVoidPtr((void*)function));
  PyModule_AddObject(module, name, checked(PyCFunction_New((new PyMethodDef{name, wrapper, METH_VARARGS, nullptr}), self)));
}

}  // namespace simulator::python
