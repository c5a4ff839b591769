// What the shadow needs to know of an operator. Trials need no rule, so these only make them fast and safe.
#pragma once
#include <ATen/core/function_schema.h>

#include <algorithm>
#include <string_view>
#include <vector>

#include "effects.h"

namespace simulator::shadow {

enum class Way {
  kTrials,
  kCopies,    // copy_.
  kMoves,     // Each element of the result is one of an argument, so the operator can run on the masks.
  kCompares,  // Trials would hardly hit the one value that is equal.
  kReturns,   // The host gets the value.
  kAsserts,
  kResizes,  // It touches no element.
};

enum class Role {
  kData,
  kOverwritten,
  kPicked,    // Indices choose the part that is touched. It may be a huge cache, so it is never scanned or copied.
  kSelector,  // A mask or a condition.
  kIndex,     // If it holds integers. The CPU's kernels do not all check them, so there is no trial.
  kTame,      // A wild value could crash the CPU's kernel, or keep it busy for hours.
};

struct Rule {
  explicit Rule(const c10::FunctionSchema& schema) {
    std::string_view full = schema.name();
    bool is_torchs = full.starts_with("aten::");
    std::string_view name = is_torchs ? full.substr(6) : "";
    std::string_view family = name.ends_with("_") ? name.substr(0, name.size() - 1) : name;
    auto takes = [&](const char* argument) { return schema.argumentIndexWithName(argument).has_value(); };

    bool picks = is_one_of(family, {"index", "index_select", "gather", "take", "masked_select", "_index_put_impl",
                                    "index_copy", "scatter", "put", "masked_scatter", "masked_fill", "index_fill"}) &&
                 !takes("reduce");
    if (picks || is_one_of(family, {"cat", "_stack", "where", "flip", "roll"})) way = Way::kMoves;
    if (name == "copy_") way = Way::kCopies;
    if (is_one_of(family, {"eq", "ne"})) way = Way::kCompares;
    if (is_one_of(name, {"_local_scalar_dense", "equal"})) way = Way::kReturns;
    if (is_one_of(name, {"_assert_async", "_functional_assert_async"})) way = Way::kAsserts;
    if (is_one_of(name, {"resize_", "set_", "is_set_to"})) way = Way::kResizes;
    accumulate = schema.argumentIndexWithName("accumulate").value_or(-1);

    bool fills = is_one_of(name, {"copy_", "fill_", "zero_"}) || (takes("generator") && name != family && !takes("noise"));
    // A backward's indices are the forward's results, and the targets of CTC are padded.
    bool may_skip_indices = has_one_of(name, {"backward", "ctc_loss"});
    bool is_delicate = !is_torchs || takes("generator") || takes("random_samples") ||
                       has_one_of(name, {"eig", "svd", "lstsq", "matrix_exp", "polynomial", "zeta", "polygamma"});
    bool counts = is_one_of(name, {"bincount"}) || name.starts_with("_convert_indices");
    for (const c10::Argument& argument : schema.arguments()) {
      std::string_view own = argument.name();
      is_written.push_back(simulator::is_written(argument));
      is_out.push_back(argument.is_out() || (is_written.back() && name.starts_with("_cumm")));
      bool indexes = (counts && own == "self") ||
                     (!is_written.back() && has_one_of(own, {"index", "indices", "target", "offset", "pivots", "repeats",
                                                             "length", "sorter", "_size"}));
      roles.push_back(is_out.back() || (fills && own == "self")     ? Role::kOverwritten
                      : picks && own == "self"                      ? Role::kPicked
                      : indexes && may_skip_indices                 ? Role::kTame
                      : indexes && is_torchs                        ? Role::kIndex
                      : is_delicate || own == "grid"                ? Role::kTame
                      : is_one_of(own, {"mask", "condition"})       ? Role::kSelector
                                                                    : Role::kData);
    }
    for (const c10::Argument& result : schema.returns()) is_fresh.push_back(!result.alias_info());
  }

  Way way = Way::kTrials;
  int accumulate = -1;  // The argument that makes a move a sum.
  std::vector<Role> roles;
  std::vector<bool> is_written, is_out;  // For each argument.
  std::vector<bool> is_fresh;            // For each result.

 private:
  using Names = std::initializer_list<std::string_view>;

  static bool is_one_of(std::string_view name, Names names) { return std::ranges::find(names, name) != names.end(); }
  static bool has_one_of(std::string_view name, Names parts) {
    return std::ranges::any_of(parts, [&](std::string_view part) { return name.find(part) != name.npos; });
  }
};

}  // namespace simulator::shadow
