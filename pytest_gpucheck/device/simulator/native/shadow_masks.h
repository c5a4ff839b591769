// A tensor's bytes and its mask as CPU tensors of integers, so that torch's own kernels can work on them.
#pragma once
#include "sparse.h"
// After that one, which chooses how much of torch's headers is read.
#include <ATen/EmptyTensor.h>

#include "shadow.h"

namespace simulator::shadow {

constexpr int64_t kAllDefined = -1;

inline View view_of(const Tensor& tensor) { return View(*tensor.unsafeGetTensorImpl()); }

inline Tensor over(Storage storage, ScalarType type, IntArrayRef sizes, IntArrayRef strides) {
  Tensor made = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(DispatchKey::CPU), scalarTypeToTypeMeta(type));
  made.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  return made;
}

// "Words" have the shape of a tensor and one more dimension, for the one or two integers that make an element.
inline ScalarType word_type(const Tensor& tensor) {
  size_t item = tensor.itemsize();
  return item == 1 ? kChar : item == 2 ? kShort : item == 4 ? kInt : kLong;
}

inline int64_t words_per_element(const Tensor& tensor) { return (tensor.itemsize() + 7) / 8; }

// kCarried in each byte.
inline int64_t all_carried(const Tensor& words) { return 0x0101010101010101 >> (64 - 8 * words.itemsize()); }

// The memory at `first`, laid out as `tensor` is. It is not kept alive.
inline Tensor words_at(void* first, const Tensor& tensor) {
  DimVector sizes(tensor.sizes()), strides(tensor.strides());
  for (int64_t& stride : strides) stride *= words_per_element(tensor);
  sizes.push_back(words_per_element(tensor));
  strides.push_back(1);
  return over(Storage(Storage::use_byte_size_t(), view_of(tensor).span, DataPtr(first, kCPU)), word_type(tensor), sizes, strides);
}

inline Tensor words_of(const Tensor& tensor) { return words_at(view_of(tensor).first, tensor); }

inline Tensor mask_in(const Region& region, const Tensor& tensor) {
  return words_at(region.mask_at(view_of(tensor).first), tensor);
}

inline Tensor defined_mask(const Tensor& tensor) {
  DimVector sizes(tensor.sizes());
  sizes.push_back(words_per_element(tensor));
  return Tensor(at::detail::empty_cpu({}, word_type(tensor))).fill_(kAllDefined).expand(sizes);
}

// From a flag per word to one per element.
inline Tensor per_element(const Tensor& flags) { return flags.size(-1) == 1 ? flags.squeeze(-1) : flags.any(-1); }

// `mask` can be broadcast to the words of `target`.
inline void store_mask(const Tensor& target, const Tensor& mask, const Origin& origin) {
  View view = view_of(target);
  if (!view.span) return;
  if (!mask.ne(kAllDefined).any().item<bool>()) return define(view);
  auto region = receive(view, origin);
  if (!region) return;  // The host's copy counts as defined.
  mask_in(*region, target).copy_(mask.bitwise_or(all_carried(mask)));
  release(*region);
}

// `flags` has a bool per element.
inline void store_undefined(const Tensor& target, const Tensor& flags, const Origin& origin) {
  store_mask(target, flags.unsqueeze(-1).to(word_type(target)).sub(1), origin);
}

// An argument that has undefined bytes, or may have if it is picked from.
struct Suspect {
  Tensor tensor;
  size_t position;
  std::shared_ptr<Region> region;
  Origin origin;
  bool is_sparse_index;

  Tensor mask() const { return mask_in(*region, tensor); }
  Tensor undefined_elements() const { return per_element(mask().ne(kAllDefined)); }
};

inline const Suspect* find_suspect(const std::vector<Suspect>& suspects, const Tensor& tensor) {
  auto found = std::ranges::find_if(suspects, [&](const Suspect& suspect) { return suspect.tensor.is_same(tensor); });
  return found == suspects.end() ? nullptr : &*found;
}

template <class Change>
IValue with_tensors(const IValue& value, Change change) {
  if (value.isTensor() && is_sparse(value.toTensor())) return sparse_on(kCPU, value.toTensor(), change);
  if (value.isTensor()) return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, with_tensors(list.get(i), change));
  return list;
}

// A repeated kernel must not warn again, or leave a device-side assert behind.
struct Repeating : WarningHandler {
  void process(const Warning&) override {}
  ~Repeating() override { sticky_error = error; }

  const std::string* error = sticky_error;
  WarningUtils::WarningHandlerGuard quiet{this};
};

}  // namespace simulator::shadow
