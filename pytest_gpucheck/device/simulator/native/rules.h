// Applies operator_rules.txt, which says where CUDA's kernels accept and refuse other calls than the CPU's.
//
// A line has an operator's name, a kind, a pattern, the types that T stands for in it, an error's class and its
// text. A text with no class is the name of a kernel that is not implemented for T. The kinds are:
//   refuse   CUDA refuses calls with this signature, and the CPU takes them.
//   alert    In deterministic mode, CUDA's kernel for this signature says that it is not deterministic.
//   lack     If the CPU has no kernel for T, then neither has CUDA.
//   widen    If the CPU has no kernel for T, CUDA has. That is taken for granted where T has half precision.
//   scalar   The argument that the pattern names may not be a scalar on the CPU.
//   missing  This overload has no kernel for the dispatch key that the pattern names.
#pragma once
#include <ATen/Context.h>

#include <sstream>
#include <unordered_map>

#include "widening.h"

namespace simulator {

using Types = uint64_t;  // A bit for each ScalarType.

constexpr Types bit(ScalarType type) { return Types(1) << int(type); }
constexpr ScalarType kRuledTypes[] = {kBool,     kByte,  kChar,   kShort,       kInt,          kLong,         kHalf,
                                      kBFloat16, kFloat, kDouble, kComplexHalf, kComplexFloat, kComplexDouble};
constexpr Types kHalves = bit(kHalf) | bit(kBFloat16) | bit(kComplexHalf);

inline std::string replaced(std::string text, std::string_view mark, std::string_view word) {
  for (size_t at; (at = text.find(mark)) != text.npos;) text.replace(at, mark.size(), word);
  return text;
}

struct Rule {
  std::string kind, pattern;
  Types types = 0;
  std::string error, text;
};

struct RuleBook {
  std::unordered_map<std::string, std::vector<Rule>> of_operator;
  std::string doubt;  // Set if this torch is newer than the rules, and may have gained kernels since.

  void read(const std::string& text) {
    std::istringstream lines(text);
    for (std::string line; std::getline(lines, line);) {
      std::istringstream columns(line);
      std::string name, types;
      Rule rule;
      for (auto* column : {&name, &rule.kind, &rule.pattern, &types, &rule.error, &rule.text}) std::getline(columns, *column, '\t');
      for (ScalarType type : kRuledTypes)
        if (types == "*" || (" " + types + " ").find(std::string(" ") + toString(type) + " ") != types.npos) rule.types |= bit(type);
      of_operator[name].push_back(std::move(rule));
    }
  }

  bool is_missing(const OperatorHandle& op, DispatchKey key) const {
    std::string name = toString(op.operator_name());
    auto found = name.starts_with("aten::") && doubt.empty() ? of_operator.find(name.substr(6)) : of_operator.end();
    return found != of_operator.end() && std::ranges::count(found->second, toString(key), &Rule::pattern);
  }

  void require_certainty() const {
    if (!doubt.empty()) not_simulated(doubt);
  }
};

inline RuleBook& rule_book = forever<RuleBook>();

// What a rule can depend on. scripts/operator_rules/calls.py must give the same words.
class Signature {
 public:
  std::optional<ScalarType> first;  // What T stands for.

  Signature(const FunctionSchema& schema, const Stack& arguments) {
    for (size_t i = 0; i < arguments.size(); i++) {
      const Argument& argument = schema.arguments()[i];
      std::string word = word_for(argument, arguments[i]);
      if (word.empty()) continue;
      bool is_loose = word == "true" || word == "false" || word[0] == '#';
      // An `out` of the input's type, or for indices, changes nothing.
      bool is_plain_out = argument.is_out() && (word == "T" || (word == "Long" && has_out_));
      has_out_ |= argument.is_out();
      for (int form = 0; form < 4; form++) {
        if (form & 1 && is_plain_out) continue;
        forms_[form] += (forms_[form].empty() ? "" : " ") + (form & 2 && is_loose ? "*" : word);
      }
    }
  }

  bool matches(const Rule& rule) const { return first && rule.types & bit(*first) && std::ranges::count(forms_, rule.pattern); }

 private:
  std::string word_for(ScalarType type) {
    if (!first) first = type;
    return type == *first ? "T" : toString(type);
  }

  static std::string kind_of_number(ScalarType type) {
    return type == kBool ? "#bool" : isComplexType(type) ? "#complex" : isFloatingType(type) ? "#float" : "#int";
  }

  std::string word_for(const Argument& argument, const IValue& value) {
    TypePtr type = unless_none(argument.real_type());
    if (type->kind() == TypeKind::IntType && (argument.name().ends_with("mode") || argument.name().ends_with("reduction")))
      return value.isNone() ? "-" : std::to_string(value.toInt());
    bool is_list = type->kind() == TypeKind::ListType && unless_none(type->containedType(0))->kind() == TypeKind::TensorType;
    constexpr TypeKind kinds[] = {TypeKind::TensorType, TypeKind::ScalarTypeType, TypeKind::NumberType, TypeKind::StringType, TypeKind::BoolType};
    if (!is_list && !std::ranges::count(kinds, type->kind())) return "";
    if (value.isNone() || (value.isTensor() && !value.toTensor().defined())) return "-";
    if (type->kind() == TypeKind::BoolType) return value.toBool() ? "true" : "false";
    if (type->kind() == TypeKind::StringType) return "'" + value.toStringRef() + "'";
    if (type->kind() == TypeKind::ScalarTypeType) return word_for(value.toScalarType());
    if (type->kind() == TypeKind::NumberType) return kind_of_number(value.toScalar().type());
    if (is_list) {
      std::set<ScalarType> types;
      each_tensor(value, [&](const Tensor& tensor) { types.insert(tensor.scalar_type()); });
      return types.size() == 1 ? word_for(*types.begin()) : "?";
    }
    const Tensor& tensor = value.toTensor();
    if (is_sparse(tensor)) return "?";
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return kind_of_number(tensor.scalar_type());
    return word_for(tensor.scalar_type()) + (tensor.dim() || argument.is_out() ? "" : "()");
  }

  std::string forms_[4];  // With and without plain outs, and with and without flags.
  bool has_out_ = false;
};

class OperatorRules {
 public:
  // An in-place operator also refuses what its functional form does.
  explicit OperatorRules(const FunctionSchema& schema) : schema_(schema) {
    if (!schema.name().starts_with("aten::")) return;
    std::string name = schema.name().substr(6);
    add(name);
    if (name.ends_with('_')) add(name.substr(0, name.size() - 1));
    // A GPU has no half precision in the rest of these either.
    widens_halves_ = name.find("linalg") == name.npos;
  }

  void check_cpu_scalar(const Argument& argument, const Tensor& scalar, Device device) const {
    if (scalar.unsafeGetTensorImpl()->is_wrapped_number()) return;
    for (const Rule* rule : rules_) {
      if (rule->kind != "scalar" || rule->pattern != argument.name()) continue;
      rule_book.require_certainty();
      TORCH_CHECK(rule->text.empty(), replaced(rule->text, "{device}", device.str()));
      TORCH_CHECK(false, "Expected all tensors to be on the same device, but found at least two devices, ", device,
                  " and cpu! (for argument ", argument.name(), " in ", schema_.name(), ")");
    }
  }

  void check_determinism(const Stack& arguments) const {
    if (!alerts_ || !at::globalContext().deterministicAlgorithms() || is_trivial(arguments)) return;
    if (const Rule* rule = find("alert", Signature(schema_, arguments))) {
      if (!at::globalContext().deterministicAlgorithmsWarnOnly()) rule_book.require_certainty();
      at::Context::alertNotDeterministic(rule->text);
    }
  }

  void run(const OperatorHandle& op, HostKernel kernel, Stack* stack) const {
    Types types = types_in(*stack);
    if (!(types & (ruled_types_ | kHalves))) return kernel(op, stack);
    const Rule* refusal = nullptr;
    std::optional<ScalarType> first;
    if (types & refused_types_ && !is_trivial(*stack)) {
      Signature signature(schema_, *stack);
      refusal = find("refuse", signature);
      first = signature.first;
    }
    if (refusal && schema_.is_mutable() && inputs_in(*stack)) raise(*refusal, *first);
    int64_t fewest = inputs_in(*stack) ? 1 : 2;
    // Resizing an image to its own size is a copy.
    Tensor image = refusal && schema_.name().find("upsample") != std::string::npos ? (*stack)[0].toTensor() : Tensor();
    run_in_a_type_that_the_cpu_has(op, kernel, stack);
    if (image.defined() && image.sizes() == (*stack)[0].toTensor().sizes()) return;
    // Only the result's size tells whether CUDA would have come as far as its check.
    if (refusal && largest(*stack) >= fewest) raise(*refusal, *first);
  }

 private:
  void add(const std::string& name) {
    auto found = rule_book.of_operator.find(name);
    if (found == rule_book.of_operator.end()) return;
    for (const Rule& rule : found->second) {
      rules_.push_back(&rule);
      if (rule.kind == "refuse") refused_types_ |= rule.types;
      if (rule.kind == "alert") alerts_ = true;
      else ruled_types_ |= rule.types;
    }
  }

  const Rule* find(std::string_view kind, const Signature& signature) const {
    auto found = std::ranges::find_if(rules_, [&](const Rule* rule) { return rule->kind == kind && signature.matches(*rule); });
    return found == rules_.end() ? nullptr : *found;
  }

  const Rule* find(std::string_view kind, ScalarType type) const {
    auto found = std::ranges::find_if(rules_, [&](const Rule* rule) { return rule->kind == kind && rule->types & bit(type); });
    return found == rules_.end() ? nullptr : *found;
  }

  [[noreturn]] static void raise(const Rule& rule, ScalarType type) {
    rule_book.require_certainty();
    if (rule.error.empty()) C10_THROW_ERROR(NotImplementedError, str('"', rule.text, "\" not implemented for '", toString(type), "'"));
    std::string text = replaced(rule.text, "{T}", toString(type));
    if (rule.error == "NotImplementedError") C10_THROW_ERROR(NotImplementedError, text);
    if (rule.error == "TypeError") C10_THROW_ERROR(TypeError, text);
    if (rule.error == "ValueError") C10_THROW_ERROR(ValueError, text);
    C10_THROW_ERROR(Error, text);
  }

  Types types_in(const Stack& arguments) const {
    Types types = 0;
    for (size_t i = 0; i < arguments.size(); i++) {
      each_tensor(arguments[i], [&](const Tensor& tensor) { types |= bit(tensor.scalar_type()); });
      if (arguments[i].isInt() && schema_.arguments()[i].name() == "dtype") types |= bit(arguments[i].toScalarType());
    }
    return types;
  }

  template <class Visit>
  void each_input(const Stack& arguments, Visit visit) const {
    for (size_t i = 0; i < arguments.size(); i++)
      if (!schema_.arguments()[i].is_out()) each_tensor(arguments[i], visit);
  }

  int inputs_in(const Stack& arguments) const {
    int count = 0;
    each_input(arguments, [&](const Tensor&) { count++; });
    return count;
  }

  static int64_t largest(const Stack& results) {
    int64_t most = -1;
    for (const IValue& value : results) each_tensor(value, [&](const Tensor& tensor) { most = std::max(most, tensor.numel()); });
    return most < 0 ? INT64_MAX : most;
  }

  // CUDA's kernels often return from such calls before they look at the type.
  bool is_trivial(const Stack& arguments) const {
    int64_t least = INT64_MAX, most = -1;
    each_input(arguments, [&](const Tensor& tensor) {
      least = std::min(least, tensor.numel());
      most = std::max(most, tensor.numel());
    });
    return least == 0 || most == 1;
  }

  static std::optional<ScalarType> type_lacked(std::string_view error) {
    for (std::string_view words : {"not implemented for '", "support tensors of type: ", "Unsupported dtype "}) {
      size_t start = error.find(words);
      if (start == error.npos) continue;
      std::string_view name = error.substr(start + words.size());
      name = name.substr(0, name.find_first_of("' \n"));
      for (ScalarType type : kRuledTypes)
        if (name == toString(type)) return type;
    }
    return std::nullopt;
  }

  void run_in_a_type_that_the_cpu_has(const OperatorHandle& op, HostKernel kernel, Stack* stack) const {
    Stack arguments = *stack;
    try {
      kernel(op, stack);
    } catch (const Error& error) {
      auto lacked = type_lacked(error.what_without_backtrace());
      if (!lacked) throw;
      bool is_half = bit(*lacked) & kHalves;
      if (const Rule* rule = find("lack", *lacked); rule && !(is_half && is_trivial(arguments))) raise(*rule, *lacked);
      if (is_half ? !widens_halves_ : !find("widen", *lacked)) throw;
      *stack = std::move(arguments);
      run_widened(op, stack, [&](ScalarType type) { return is_half ? half_to_float(type) : type == *lacked ? kDouble : type; }, kernel);
    }
  }

  const FunctionSchema& schema_;
  std::vector<const Rule*> rules_;
  Types ruled_types_ = 0, refused_types_ = 0;
  bool alerts_ = false, widens_halves_ = true;
};

}  // namespace simulator
