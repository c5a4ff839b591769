// Finds the storages that some Python objects lead to. It runs after most tests that have a fixture on the GPU,
// and the same walk in Python costs as much as a sixth of a small training step.
#include <Python.h>
#include <c10/core/TensorImpl.h>
#include <c10/util/flat_hash_map.h>

#include <memory>
#include <utility>
#include <vector>

#include "ways.h"

namespace {

using namespace context;

using Owned = std::unique_ptr<PyObject, decltype([](PyObject* object) { Py_DECREF(object); })>;
struct PythonError {};

Owned checked(PyObject* object) { return object ? Owned(object) : throw PythonError(); }

// Torch's own descriptors of a tensor's attributes. A subclass may redefine the names.
PyObject *cdata, *grad_fn, *grad, *base;

Owned get(PyObject* tensor, PyObject* attribute) {
  return checked(Py_TYPE(attribute)->tp_descr_get(attribute, tensor, nullptr));
}

struct Node {
  Owned object;
  Py_ssize_t references = 1;  // Those that we know of, starting with our own.
  size_t cpp_references = 1;  // The same for a tensor in C++, starting with its Python object's.
  c10::TensorImpl* tensor = nullptr;
  size_t first_edge = 0, last_edge = 0;
  bool is_kept = false;
};

class Walk {
 public:
  Walk(PyObject* roots, PyObject* way_of, PyObject* hidden_by, size_t most) : way_of(way_of), hidden_by(hidden_by) {
    positions.reserve(512);
    // The list has one reference to each root, and its holder another.
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(roots); i++) add(PyList_GET_ITEM(roots, i), 2);
    for (size_t i = 0; i < nodes.size() && nodes.size() < most; i++) {
      nodes[i].first_edge = edges.size();
      enter(i);
      nodes[i].last_edge = edges.size();
    }
  }

  // As the collector does: what has more references than we have come across is held from outside.
  void mark_kept() {
    std::vector<size_t> pending;
    for (size_t i = 0; i < nodes.size(); i++) {
      const Node& node = nodes[i];
      size_t in_cpp = node.tensor ? c10::raw::intrusive_ptr::use_count(node.tensor) : 1;
      // While C++ holds a tensor, it also holds the Python object, once.
      if (in_cpp > node.cpp_references || Py_REFCNT(node.object.get()) > node.references + (in_cpp > 1))
        pending.push_back(i);
    }
    while (!pending.empty()) {
      Node& node = nodes[pending.back()];
      pending.pop_back();
      if (std::exchange(node.is_kept, true)) continue;
      pending.insert(pending.end(), edges.begin() + node.first_edge, edges.begin() + node.last_edge);
    }
  }

  // With `alone`, not those that another tensor shares, such as one from detach().
  PyObject* addresses(bool alone) {
    ska::flat_hash_map<c10::StorageImpl*, size_t> users;
    for (const Node& node : nodes)
      if (node.tensor && !node.is_kept && node.tensor->unsafe_storage())
        users[node.tensor->unsafe_storage().unsafeGetStorageImpl()]++;
    Owned found = checked(PySet_New(nullptr));
    for (auto [storage, count] : users) {
      if (storage->pyobj_slot()->load_pyobj()) count++;
      if (alone && c10::raw::intrusive_ptr::use_count(storage) > count) continue;
      Owned address = checked(PyLong_FromVoidPtr(storage->_mutable_data_ptr_no_checks().get()));
      if (PySet_Add(found.get(), address.get())) throw PythonError();
    }
    return found.release();
  }

 private:
  // With no references, C++ holds it. Runs no Python code, since it is called in the middle of a traversal.
  void add(PyObject* object, int references) {
    // Most of a model's objects are its empty tables of hooks.
    bool is_table = PyODict_CheckExact(object) || PyDict_CheckExact(object);
    if (is_table ? !PyDict_GET_SIZE(object) : PySet_CheckExact(object) && !PySet_GET_SIZE(object)) return;
    // Autograd's nodes are not tracked.
    if (object == Py_None || PyType_Check(object) || (references && !PyObject_GC_IsTracked(object))) return;
    auto [entry, is_new] = positions.emplace(object, nodes.size());
    if (is_new) nodes.push_back({Owned(Py_NewRef(object))});
    nodes[entry->second].references += references;
    nodes[entry->second].cpp_references += !references;
    edges.push_back(entry->second);
  }

  void enter(size_t position) {
    PyObject* object = nodes[position].object.get();
    PyTypeObject* type = Py_TYPE(object);
    auto [known, is_new] = ways.emplace(type, STOP);
    if (is_new) known->second = Way(PyLong_AsLong(checked(PyObject_CallOneArg(way_of, (PyObject*)type)).get()));
    Way way = known->second;
    if (way != STOP && way != CLOSURE && PyObject_IS_GC(object))
      type->tp_traverse(object, [](PyObject* held, void* walk) { return ((Walk*)walk)->add(held, 1), 0; }, this);
    if (way == TENSOR) {
      nodes[position].tensor = (c10::TensorImpl*)PyLong_AsVoidPtr(get(object, cdata).get());
      if (!nodes[position].tensor->autograd_meta()) return;
      if (!follow(object, grad_fn)) follow(object, grad);
      follow(object, base);
    } else if (way == CLOSURE) {  // A factory owns what it closes over, but not its globals.
      if (PyObject* closure = PyFunction_GetClosure(object)) add(closure, 1);
    } else if (way == REFERENTS_AND_HIDDEN) {
      Owned held = checked(PyObject_CallOneArg(hidden_by, object));
      for (Py_ssize_t i = 0; i < PyList_GET_SIZE(held.get()); i++) add(PyList_GET_ITEM(held.get(), i), 0);
    }
  }

  bool follow(PyObject* tensor, PyObject* attribute) {
    Owned held = get(tensor, attribute);
    add(held.get(), 0);
    return held.get() != Py_None;
  }

  PyObject *way_of, *hidden_by;
  std::vector<Node> nodes;
  std::vector<size_t> edges;
  ska::flat_hash_map<PyObject*, size_t> positions;
  ska::flat_hash_map<PyTypeObject*, Way> ways;
};

// addresses(roots, way_of, hidden_by, most_objects, alone)
PyObject* addresses(PyObject*, PyObject* arguments) {
  PyObject *roots, *way_of, *hidden_by;
  Py_ssize_t most;
  int alone;
  if (!PyArg_ParseTuple(arguments, "O!OOnp", &PyList_Type, &roots, &way_of, &hidden_by, &most, &alone)) return nullptr;
  try {
    Walk walk(roots, way_of, hidden_by, most);
    if (alone) walk.mark_kept();
    return walk.addresses(alone);
  } catch (const PythonError&) {
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

PyMethodDef methods[] = {{"addresses", addresses, METH_VARARGS, nullptr}, {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "gpucheck_walker", nullptr, -1, methods};

}  // namespace

PyMODINIT_FUNC PyInit_gpucheck_walker() try {
  Owned type = checked(PyObject_GetAttrString(checked(PyImport_ImportModule("torch._C")).get(), "TensorBase"));
  auto descriptor = [&](const char* name) { return checked(PyObject_GetAttrString(type.get(), name)).release(); };
  cdata = descriptor("_cdata"), grad_fn = descriptor("grad_fn"), grad = descriptor("grad"), base = descriptor("_base");
  return PyModule_Create(&definition);
} catch (const PythonError&) {
  return nullptr;
}
