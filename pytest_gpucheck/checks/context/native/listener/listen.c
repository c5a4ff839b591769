// Calls a listener after a built-in function, which stays the same object with the same hash: torch keeps
// references to its setters in many places, and Dynamo and export recognise them by identity.
#include <Python.h>

#define CAPACITY 128

static struct Entry {
  PyObject *function, *twin, *listener;
  PyMethodDef definition;
} entries[CAPACITY];
static int count;

static struct Entry* entry_of(PyObject* function) {
  for (int i = 0; i < count; i++)
    if (entries[i].function == function) return &entries[i];
  return NULL;
}

static PyObject* call_then_listen(PyObject* function, PyObject* const* arguments, size_t number, PyObject* names) {
  struct Entry* entry = entry_of(function);
  PyObject* result = PyObject_Vectorcall(entry->twin, arguments, number, names);
  if (!result || entry->listener == Py_None) return result;
  PyObject* listener = Py_NewRef(entry->listener);
  PyObject* heard = PyObject_CallNoArgs(listener);
  Py_DECREF(listener);
  if (heard) Py_DECREF(heard);
  else Py_CLEAR(result);  // Such as Ctrl-C.
  return result;
}

// listen(function, listener): None as the listener makes the function silent again.
static PyObject* listen_to(PyObject* module, PyObject* arguments) {
  PyCFunctionObject* function;
  PyObject* listener;
  if (!PyArg_ParseTuple(arguments, "O!O", &PyCFunction_Type, &function, &listener)) return NULL;
  struct Entry* entry = entry_of((PyObject*)function);
  if (!entry) {
    if (count == CAPACITY) return PyErr_Format(PyExc_RuntimeError, "too many functions");
    PyObject* twin = PyCFunction_NewEx(function->m_ml, function->m_self, function->m_module);
    if (!twin) return NULL;
    entry = &entries[count++];
    *entry = (struct Entry){Py_NewRef((PyObject*)function), twin, NULL, *function->m_ml};
    // The interpreter goes round `vectorcall` only for flags that it knows exactly. This one has no effect.
    entry->definition.ml_flags |= METH_COEXIST;
    function->m_ml = &entry->definition;
    function->vectorcall = call_then_listen;
  }
  Py_XSETREF(entry->listener, Py_NewRef(listener));
  Py_RETURN_NONE;
}

static PyMethodDef methods[] = {{"listen", listen_to, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "gpucheck_listener", NULL, -1, methods};

PyMODINIT_FUNC PyInit_gpucheck_listener(void) { return PyModule_Create(&definition); }
