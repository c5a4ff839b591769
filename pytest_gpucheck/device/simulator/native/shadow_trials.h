// Finds which results of a kernel depend on undefined bytes: it runs again on copies in which those bytes have other
// values. That can miss a dependence, but never invents one.
#pragma once
#include <ATen/Parallel.h>

#include "shadow_masks.h"
#include "shadow_rules.h"

namespace simulator::shadow {

constexpr int kTrials = 6;

// The elements of one argument as they were before the kernel ran, and no more of its storage.
class Snapshot {
 public:
  Snapshot(const Tensor& tensor, const Suspect* suspect, bool is_tame, uint64_t seed)
      : original(tensor), shape_(tensor.sizes()), is_tame_(is_tame), seed_(seed) {
    data_ = without_repeats(words_of(tensor)).clone();
    if (suspect) mask_ = without_repeats(suspect->mask()).clone();
  }

  Tensor for_trial(int trial) const {
    Tensor words = data_.clone();
    if (mask_.defined()) refill((uint8_t*)words.mutable_data_ptr(), trial);
    DimVector strides;
    for (size_t i = 0; i < shape_.size(); i++)
      strides.push_back(words.size(i) == shape_[i] ? words.stride(i) / words.size(-1) : 0);
    Tensor made = over(words.storage(), original.scalar_type(), shape_, strides);
    made._set_conj(original.is_conj());
    made._set_neg(original.is_neg());
    return made;
  }

  Tensor original;

 private:
  static Tensor without_repeats(Tensor words) {
    for (int64_t i = 0; i < words.dim(); i++)
      if (!words.stride(i) && words.size(i) > 1) words = words.narrow(i, 0, 1);
    return words;
  }

  // Zero; NaN or -1; large and large but negative, in an order that differs between two arguments; random. Tame floats
  // lie between 0 and 2. Tame integers are zero, or stay as they are.
  void refill(uint8_t* bytes, int trial) const {
    constexpr uint8_t wild[kTrials] = {0x00, 0xFF, 0x7B, 0xFA}, tame[kTrials] = {0x00, 0x3F, 0x3E, 0x3D, 0x3C, 0x38};
    ScalarType type = original.scalar_type();
    bool is_tame = is_tame_ && type != kBool, is_random = !is_tame && trial > 3;
    if (is_tame && trial && isIntegralType(type, false)) return;
    uint8_t bits = type == kBool ? 1 : 0xFF, fill = (is_tame ? tame : wild)[trial / 2 == 1 ? trial ^ (seed_ & 1) : trial] & bits;
    auto* mask = (const uint8_t*)mask_.const_data_ptr();
    uint64_t state = (seed_ * kTrials + trial) * 0x9E3779B97F4A7C15;
    for (size_t i = 0, size = mask_.nbytes(); i < size; i++) {
      if (is_random) fill = (state = state * 6364136223846793005 + 1442695040888963407) >> 56 & bits;
      if (mask[i] != kDefined) bytes[i] = fill;
    }
  }

  DimVector shape_;
  Tensor data_, mask_;
  bool is_tame_;
  uint64_t seed_;
};

// What a call leaves behind: the arguments that it writes, and then its other results.
inline std::vector<Tensor> outputs_of(const Rule& rule, const Stack& arguments, const Stack& results) {
  std::vector<Tensor> outputs;
  auto add = [&](const Tensor& tensor) { outputs.push_back(tensor); };
  for (size_t i = 0; i < arguments.size(); i++)
    if (rule.is_written[i]) each_tensor(arguments[i], add);
  for (size_t i = 0; i < results.size(); i++)
    if (rule.is_fresh[i]) each_tensor(results[i], add);
  return outputs;
}

class Trials {
 public:
  // Before the kernel runs.
  Trials(const KernelCall& call, const Rule& rule, const std::vector<Suspect>& suspects) : call_(call), rule_(rule) {
    for (size_t i = 0; i < call.on_host.size(); i++) {
      if (rule.roles[i] == Role::kOverwritten) continue;
      each_tensor(call.on_host[i], [&](const Tensor& tensor) {
        const Suspect* suspect = find_suspect(suspects, tensor);
        if ((suspect || rule.is_written[i]) && view_of(tensor).span && !snapshot_of(tensor))
          snapshots_.emplace_back(tensor, suspect, rule.roles[i] == Role::kTame, snapshots_.size() + 1);
      });
    }
  }

  // After it has run. Returns how the values were used, or else sets `undefined`.
  std::optional<Use> run() {
    Repeating repeating;
    OneThread in_order(rule_.accumulate >= 0);
    std::vector<Tensor> first, real = outputs_of(rule_, call_.arguments, call_.results);
    undefined.resize(real.size());
    for (int trial = 0; trial < kTrials; trial++) {
      Stack arguments = arguments_for(trial), results = arguments;
      try {
        call_.run_on(results);
      } catch (const c10::Error& error) {
        if (!std::string_view(error.what_without_backtrace()).starts_with("ZeroDivisionError")) return FAILURE;
        continue;  // A GPU divides integers by zero.
      }
      std::vector<Tensor> outputs = outputs_of(rule_, arguments, results);
      if (!std::ranges::equal(outputs, real, {}, &Tensor::sizes, &Tensor::sizes)) return SHAPE;
      if (first.empty()) first = std::move(outputs);
      else if (compare(first, outputs)) break;
    }
    return {};
  }

  std::vector<Tensor> undefined;  // For each of the outputs, a bool per element; or nothing, if it is defined.

 private:
  // With several threads, the CPU adds to one element in any order.
  struct OneThread {
    explicit OneThread(bool is_needed) : before(is_needed ? at::get_num_threads() : 1) {
      if (before > 1) at::set_num_threads(1);
    }
    ~OneThread() {
      if (before > 1) at::set_num_threads(before);
    }
    int before;
  };

  const Snapshot* snapshot_of(const Tensor& tensor) const {
    auto found = std::ranges::find_if(snapshots_, [&](const Snapshot& one) { return one.original.is_same(tensor); });
    return found == snapshots_.end() ? nullptr : &*found;
  }

  Stack arguments_for(int trial) const {
    Stack arguments;
    for (size_t i = 0; i < call_.on_host.size(); i++) {
      arguments.push_back(with_tensors(call_.on_host[i], [&](const Tensor& tensor) {
        if (const Snapshot* snapshot = snapshot_of(tensor); snapshot && rule_.roles[i] != Role::kOverwritten)
          return snapshot->for_trial(trial);
        return rule_.is_written[i] ? tensor.clone() : tensor;
      }));
    }
    return arguments;
  }

  // Returns whether every element has differed by now.
  bool compare(const std::vector<Tensor>& first, const std::vector<Tensor>& other) {
    bool is_all = true;
    for (size_t i = 0; i < first.size(); i++) {
      if (!view_of(first[i]).span) continue;
      Tensor differs = per_element(words_of(first[i]).ne(words_of(other[i])));
      undefined[i] = undefined[i].defined() ? undefined[i].logical_or(differs) : differs;
      is_all = is_all && undefined[i].all().item<bool>();
    }
    return is_all;
  }

  const KernelCall& call_;
  const Rule& rule_;
  std::vector<Snapshot> snapshots_;
};

}  // namespace simulator::shadow
