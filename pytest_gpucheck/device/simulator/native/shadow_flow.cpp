// Follows undefined bytes through torch's operators.
#include <unordered_map>

#include "shadow_trials.h"

namespace simulator::shadow {
namespace {

// An operator keeps its place in the dispatcher for as long as it has our kernel, which is for ever.
const Rule& rule_of(const FunctionSchema& schema) {
  static auto& rules = *new std::unordered_map<const FunctionSchema*, Rule>;
  std::lock_guard lock(state_mutex);
  return rules.try_emplace(&schema, schema).first->second;
}

// One call whose arguments may have undefined bytes.
class Flow {
 public:
  Flow(const KernelCall& call, const Rule& rule) : call_(call), rule_(rule), way_(rule.way) {}

  void before() {
    find_suspects();
    if (suspects_.empty()) return;
    InsideKernel inside;
    if (way_ == Way::kMoves && can_move_masks()) return move_masks();
    scan_picked();
    if (suspects_.empty() || is_used()) return;
    if (way_ == Way::kCopies && copy()) return;
    if (way_ == Way::kCompares) return spread_by_element(origin());
    size_t bytes = 0;
    for (const Suspect& suspect : suspects_) bytes += std::min<size_t>(suspect.tensor.nbytes(), view_of(suspect.tensor).span);
    if (bytes > MAX_TRIAL_BYTES) return report(TOO_LARGE, suspects_[0].origin);
    trials_.emplace(call_, rule_, suspects_);
  }

  void after() {
    if (is_done_) return;
    std::vector<Tensor> outputs = outputs_of(rule_, call_.arguments, call_.results);
    if (trials_ || mask_.defined() || flags_.defined()) {
      InsideKernel inside;
      if (mask_.defined()) return store_mask(outputs.at(0), mask_, origin_);
      if (flags_.defined()) return store_undefined(outputs.at(0), flags_, origin_);
      if (try_out(outputs)) return;
    }
    for (const Tensor& output : outputs) define(view_of(output));
  }

  // What could not be followed counts as defined, and the test as not checked.
  void give_up(const std::exception& error) {
    auto* own = dynamic_cast<const c10::Error*>(&error);
    std::string text = call_.schema.name() + ": " + (own ? own->what_without_backtrace() : error.what());
    shadow::report(FAULT, text, {}, true);
    trials_.reset();
    mask_ = flags_ = Tensor();
    is_done_ = false;
  }

 private:
  void report(Use use, const Origin& from, std::string_view by = "") const {
    shadow::report(use, by.empty() ? call_.schema.name() : by, from, call_.phase == KernelCall::kReplay);
  }

  Origin origin() const {
    bool computes = way_ != Way::kCopies && !is_move();
    return computes ? suspects_[0].origin.after(call_.schema.name()) : suspects_[0].origin;
  }

  bool is_move() const { return way_ == Way::kMoves && (rule_.accumulate < 0 || !call_.on_host[rule_.accumulate].toBool()); }

  void find_suspects() {
    for (size_t i = 0; i < rule_.roles.size(); i++) {
      const IValue& value = call_.on_host[i];
      bool has_parts = value.isTensor() && is_sparse(value.toTensor());
      if (has_parts) way_ = Way::kTrials;
      if (rule_.roles[i] == Role::kOverwritten) continue;
      each_tensor(value, [&](const Tensor& tensor) {
        View view = view_of(tensor);
        if (!may_be_undefined(view)) return;
        auto origin = rule_.roles[i] == Role::kPicked && !has_parts ? Origin() : origin_in(view);
        bool is_index = has_parts && !tensor.is_same(parts_of(value.toTensor()).back());
        if (auto region = origin ? masked(view) : nullptr) suspects_.push_back({tensor, i, std::move(region), *origin, is_index});
      });
    }
  }

  void scan_picked() {
    if (rule_.roles[suspects_[0].position] != Role::kPicked) return;
    if (auto origin = origin_in(view_of(suspects_[0].tensor))) suspects_[0].origin = *origin;
    else suspects_.erase(suspects_.begin());
  }

  // After a use the results count as defined, so that one bug is one finding.
  bool is_used() const {
    if (way_ == Way::kReturns || way_ == Way::kAsserts) {
      const IValue &first = call_.on_host.front(), &last = call_.on_host.back();
      if (!last.isTensor() || first.toTensor().sizes() == last.toTensor().sizes())  // Or `equal` reads nothing.
        report(way_ == Way::kReturns ? REACHES_PYTHON : FAILURE, suspects_[0].origin);
      return true;
    }
    for (const Suspect& suspect : suspects_) {
      ScalarType type = suspect.tensor.scalar_type();
      bool is_index = rule_.roles[suspect.position] == Role::kIndex && (type == kLong || type == kInt);
      if (!is_index && !suspect.is_sparse_index) continue;
      report(INDEX, suspect.origin);
      return true;
    }
    return false;
  }

  // False if it takes trials.
  bool copy() {
    const Tensor &target = call_.on_host[0].toTensor(), &source = suspects_[0].tensor;
    if (call_.phase == KernelCall::kEager && !call_.arguments[0].toTensor().is_cuda()) {
      if (downloads_are_read) report(REACHES_PYTHON, suspects_[0].origin, "tolist()");
    } else if (target.dtype() == source.dtype()) {
      mask_ = suspects_[0].mask().clone();
      origin_ = origin();
    } else if (source.is_complex()) {
      return false;
    } else {
      spread_by_element(origin());
    }
    return true;
  }

  void spread_by_element(const Origin& from) {
    origin_ = from;
    flags_ = suspects_[0].undefined_elements();
    if (suspects_.size() < 2) return;
    try {
      flags_ = flags_.logical_or(suspects_[1].undefined_elements());
    } catch (const c10::Error&) {  // The shapes do not fit, which the kernel is about to say.
    }
  }

  static bool is_moved(Role role) { return role != Role::kIndex && role != Role::kSelector; }

  bool can_move_masks() const {
    std::optional<ScalarType> type;
    bool can = is_move() && std::ranges::all_of(suspects_, [&](auto& one) { return is_moved(rule_.roles[one.position]); });
    for (size_t i = 0; i < rule_.roles.size(); i++) {
      if (!is_moved(rule_.roles[i])) continue;
      each_tensor(call_.on_host[i], [&](const Tensor& tensor) {
        can = can && tensor.itemsize() <= 8 && tensor.scalar_type() == (type ? *type : *(type = tensor.scalar_type()));
      });
    }
    return can;
  }

  // Runs the operator on the masks, with the real indices. That costs what the operator costs.
  void move_masks() {
    const Suspect* picked = rule_.roles[suspects_[0].position] == Role::kPicked ? &suspects_[0] : nullptr;
    const Suspect* source = picked && suspects_.size() == 1 ? nullptr : &suspects_[picked ? 1 : 0];
    bool is_in_place = rule_.is_written[0];
    std::shared_ptr<Region> target;
    Stack masks;
    for (size_t i = 0; i < rule_.roles.size(); i++) masks.push_back(mask_argument(i));
    if (is_in_place) {
      const Tensor& self = call_.on_host[0].toTensor();
      target = source ? receive(view_of(self), source->origin) : hold(picked->region);
      if (!target) return;
      masks[0] = mask_in(*target, self).squeeze(-1);
    }
    try {
      Repeating repeating;
      call_.run_on(masks);
      is_done_ = is_in_place;
      if (!is_in_place) mask_ = masks[0].toTensor().unsqueeze(-1);
    } catch (const c10::Error&) {  // The kernel is about to raise the same error.
    }
    if (target) release(*target);
    if (!mask_.defined()) return;
    bool has_unwritten = picked && mask_.eq(kUnwritten).any().item<bool>();
    origin_ = has_unwritten ? picked->region->own : source ? source->origin : picked->region->carried;
    if (!origin_.site && picked) origin_ = picked->region->own;  // Only a part of an element is unwritten.
  }

  IValue mask_argument(size_t position) const {
    const IValue& value = call_.on_host[position];
    Role role = rule_.roles[position];
    if (call_.schema.arguments()[position].name() == "value" && !value.isTensor()) return kAllDefined;
    if (!is_moved(role)) return value;
    return with_tensors(value, [&](const Tensor& tensor) {
      if (role == Role::kOverwritten) return Tensor(at::detail::empty_cpu({0}, word_type(tensor)));
      const Suspect* suspect = find_suspect(suspects_, tensor);
      Tensor mask = suspect ? suspect->mask() : defined_mask(tensor);
      return (suspect && role != Role::kPicked ? mask.bitwise_or(all_carried(mask)) : mask).squeeze(-1);
    });
  }

  // False if the values were used.
  bool try_out(const std::vector<Tensor>& outputs) {
    if (auto use = trials_->run()) return report(*use, suspects_[0].origin), false;
    Origin from = origin();
    for (size_t i = 0; i < outputs.size(); i++) {
      if (trials_->undefined[i].defined()) store_undefined(outputs[i], trials_->undefined[i], from);
      else define(view_of(outputs[i]));
    }
    return true;
  }

  const KernelCall& call_;
  const Rule& rule_;
  Way way_;
  std::vector<Suspect> suspects_;
  // What `after` does. With none of these set, all that the kernel writes is defined.
  bool is_done_ = false;
  std::optional<Trials> trials_;
  Tensor mask_, flags_;  // Of the one output, as for `store_mask` and `store_undefined`.
  Origin origin_;
};

void follow(const KernelCall& call, const Rule& rule, function_ref<void()> run) {
  Flow flow(call, rule);
  try {
    flow.before();
  } catch (const std::exception& error) {
    flow.give_up(error);
  }
  run();
  try {
    flow.after();
  } catch (const std::exception& error) {
    flow.give_up(error);
    flow.after();
  }
}

void watch(const KernelCall& call, function_ref<void()> run) {
  if (!any() && call.schema.name() != "aten::resize_") return run();
  const Rule& rule = rule_of(call.schema);
  SmallVector<std::pair<Storage, Resizing>, 1> resizable;
  for (size_t i = 0; i < rule.roles.size() && call.phase != KernelCall::kReplay; i++) {
    if (!rule.is_out[i] && (rule.way != Way::kResizes || i)) continue;
    each_tensor(call.arguments[i], [&](const Tensor& tensor) {
      if (tensor.is_cuda() && tensor.has_storage()) resizable.emplace_back(tensor.storage(), *tensor.storage().unsafeGetStorageImpl());
    });
  }
  auto run_and_resize = [&] {
    run();
    for (auto& [storage, resizing] : resizable) resizing.finish(rule.way != Way::kResizes);
  };
  bool computes = rule.way != Way::kResizes && call.phase != KernelCall::kCapture;
  computes ? follow(call, rule, run_and_resize) : run_and_resize();
}

}  // namespace

void follow_kernels(bool follows) { watch_kernels(watch, follows); }

}  // namespace simulator::shadow
