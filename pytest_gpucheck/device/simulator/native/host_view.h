// One call's translation between CUDA tensors and CPU tensors over the same bytes.
#pragma once
#include "graphs.h"
#include "sparse.h"

namespace simulator {

template <class Change>
void map_tensors(IValue& value, Change change) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = change(value.toTensor());
  } else if (value.isList() && std::ranges::any_of(value.toListRef(), &IValue::isTensor)) {
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); i++)
      if (IValue item = list.get(i); item.isTensor() && item.toTensor().defined()) list.set(i, change(item.toTensor()));
    value = list;
  }
}

inline void require_dense(const Tensor& tensor) {
  if (tensor.is_nested()) not_simulated("nested tensors");
  if (tensor.is_quantized()) not_simulated("quantized tensors");
}

class HostView {
 public:
  Storage to_host(const Storage& storage) {
    if (auto* known = find(storages_, storage.unsafeGetStorageImpl(), &Pair<Storage>::device)) return known->host;
    Storage host(Storage::use_byte_size_t(), storage.nbytes(), DataPtr(storage.mutable_data(), kCPU),
                 GetAllocator(kCPU), storage.resizable());
    return storages_.emplace_back(Pair<Storage>{storage, std::move(host)}).host;
  }

  Tensor to_host(const Tensor& tensor) {
    if (!tensor.is_cuda() && !(aliases_pinned && tensor.has_storage() && pinned_memory.memory_at(tensor.storage().data()))) return tensor;
    if (auto* known = find(tensors_, tensor.unsafeGetTensorImpl(), &Pair<Tensor>::device)) return known->host;
    if (is_sparse(tensor)) {
      Tensor host = sparse_on(kCPU, tensor, [&](const Tensor& part) { return to_host(part); });
      return tensors_.emplace_back(Pair<Tensor>{tensor, std::move(host)}).host;
    }
    // Autograd's tensors of zeros have no bytes, and kernels know them by this key.
    auto keys = DispatchKeySet(DispatchKey::CPU) | (tensor.key_set() & DispatchKeySet(DispatchKey::ZeroTensor));
    Tensor host = at::detail::make_tensor<TensorImpl>(to_host(tensor.storage()), keys, tensor.dtype());
    host.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
    if (tensor.is_conj()) host._set_conj(true);
    if (tensor.is_neg()) host._set_neg(true);
    return tensors_.emplace_back(Pair<Tensor>{tensor, std::move(host)}).host;
  }

  // The argument that `host` stands for; a CPU argument stands for itself.
  Tensor argument_of(const Tensor& host) {
    auto* known = find(tensors_, host.unsafeGetTensorImpl(), &Pair<Tensor>::host);
    return known ? known->device : host;
  }

  // Moves a kernel's result to the current device.
  Tensor to_device(const Tensor& result) {
    if (!result.is_cpu()) return result;
    if (auto* known = find(tensors_, result.unsafeGetTensorImpl(), &Pair<Tensor>::host)) return known->device;
    if (is_sparse(result)) return sparse_on(gpu(), result, [&](const Tensor& part) { return to_device(part); });
    require_dense(result);
    result.unsafeGetTensorImpl()->set_storage_keep_dtype(to_device(result.storage()));
    result.unsafeGetTensorImpl()->_change_backend_component_keys(gpu());
    return result;
  }

  // Carries over what resize_, set_ and out= did to the aliases.
  void write_back() {
    for (auto& [device, host] : storages_) {
      if (device.data() == host.data()) continue;
      device.set_data_ptr_noswap(upload(host));
      device.set_nbytes(host.nbytes());
    }
    for (auto& [device, host] : tensors_) {  // A sparse tensor comes after its parts.
      if (is_sparse(device)) {
        if (has_changed(device, host)) assign_parts(device, host, [&](const Tensor& part) { return to_device(part); });
        continue;
      }
      auto* impl = device.unsafeGetTensorImpl();
      if (Storage storage = to_device(host.storage()); !storage.is_alias_of(device.storage()))
        impl->set_storage_keep_dtype(std::move(storage));
      if (device.sizes() != host.sizes() || device.strides() != host.strides() ||
          device.storage_offset() != host.storage_offset())
        impl->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
      if (device.is_conj() != host.is_conj()) device._set_conj(host.is_conj());
    }
  }

  Graph* graph = nullptr;  // The one that is capturing this call.
  bool aliases_pinned = false;  // For a graph, which keeps no pinned tensor alive either.

 private:
  template <class T>
  struct Pair {
    T device, host;
  };
  template <class T>
  using Pairs = SmallVector<Pair<T>, 4>;

  static const void* identity(const Storage& storage) { return storage.unsafeGetStorageImpl(); }
  static const void* identity(const Tensor& tensor) { return tensor.unsafeGetTensorImpl(); }

  template <class T>
  static Pair<T>* find(Pairs<T>& pairs, const void* wanted, T Pair<T>::* side) {
    for (auto& pair : pairs)
      if (identity(pair.*side) == wanted) return &pair;
    return nullptr;
  }

  bool has_changed(const Tensor& sparse, const Tensor& host) {
    auto is_alias = [&](const Tensor& part, const Tensor& on_host) { return part.is_same(argument_of(on_host)); };
    return sparse.sizes() != host.sizes() || !std::ranges::equal(parts_of(sparse), parts_of(host), is_alias) ||
           (sparse.layout() == kSparse && coordinates(sparse).coalesced() != coordinates(host).coalesced());
  }

  static DataPtr upload(const Storage& host) {
    DataPtr pointer = device_memory.allocate(host.data() ? host.nbytes() : 0);
    if (pointer) memcpy(pointer.get(), host.data(), host.nbytes());
    return pointer;
  }

  Storage to_device(const Storage& host) {
    if (auto* known = find(storages_, host.unsafeGetStorageImpl(), &Pair<Storage>::host)) return known->device;
    size_t bytes = host.data() ? host.nbytes() : 0;
    Storage made(Storage::use_byte_size_t(), host.nbytes(), device_memory.allocate(bytes), &device_memory, true);
    if (graph) graph->will_make(made);
    if (bytes) memcpy(made.mutable_data(), host.data(), bytes);
    return storages_.emplace_back(Pair<Storage>{std::move(made), host}).device;
  }

  Pairs<Storage> storages_;
  Pairs<Tensor> tensors_;
};

}  // namespace simulator
