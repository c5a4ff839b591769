// What device/effects.py adds to the schemas.
#pragma once
#include <ATen/core/function_schema.h>

#include <algorithm>

#include "effect_names.h"  // Generated.

namespace simulator {

inline bool is_listed(const auto& names, const std::string& name) {
  return std::find(std::begin(names), std::end(names), name) != std::end(names);
}

inline bool is_written(const c10::Argument& argument) {
  return (argument.alias_info() && argument.alias_info()->isWrite()) || is_listed(kStatistics, argument.name());
}

inline bool only_changes_metadata(const c10::FunctionSchema& schema) {
  return is_listed(kOnlyChangeMetadata, schema.name());
}

}  // namespace simulator
