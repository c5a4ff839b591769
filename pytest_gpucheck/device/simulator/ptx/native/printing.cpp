#include "printing.h"

#include <cstdio>

namespace ptx {
namespace {

constexpr size_t kMostOutput = 1 << 20;  // A GPU's buffer has a limit too.

std::string text_at(const Step& step, Addresses& addresses, int lane, u64 address) {
  const auto bytes = addresses.peek(step, lane, address);
  return address ? std::string(bytes.begin(), std::find(bytes.begin(), bytes.end(), 0)) : "(null)";
}

struct Arguments {
  std::span<const u8> bytes;
  size_t at = 0;
  int count = 0;

  template <class T>
  T next() {
    T value{};
    at = (at + sizeof(T) - 1) / sizeof(T) * sizeof(T) + sizeof(T), count++;
    if (at <= bytes.size()) memcpy(&value, bytes.data() + at - sizeof(T), sizeof(T));
    return value;
  }
};

template <class T>
std::string formatted(const std::string& specification, T value) {
  char text[4096];
  const int length = snprintf(text, sizeof text, specification.c_str(), value);
  return {text, size_t(std::clamp<int>(length, 0, sizeof text - 1))};
}

}  // namespace

void print(const Step& step, Addresses& addresses, std::string& output) {
  Row counts = {};
  for (int lane : Lanes{output.size() < kMostOutput ? step.lanes : 0}) {
    const std::string format = text_at(step, addresses, lane, step.value(1, lane));
    Arguments arguments{addresses.peek(step, lane, step.value(2, lane))};
    for (size_t at = 0; at < format.size(); at++) {
      const size_t length = format.find_first_not_of("-+ #0123456789.*", at + 1), end = format.find_first_not_of("hlzjt", length);
      if (format[at] != '%' || end == std::string::npos) {
        output += format[at];
        continue;
      }
      std::string start;
      for (char letter : format.substr(at, length - at))
        start += letter == '*' ? std::to_string(arguments.next<i32>()) : std::string(1, letter);
      const char kind = format[end];
      const std::string size = format.substr(length, end - length);
      const bool is_wide = size.find_first_not_of('h') != std::string::npos;
      if (strchr("diouxX", kind) && is_wide) output += formatted(start + "ll" + kind, (long long)arguments.next<i64>());
      else if (strchr("diouxXc", kind)) output += formatted(start + (is_wide ? "" : size) + kind, arguments.next<i32>());
      else if (strchr("fFeEgGaA", kind)) output += formatted(start + kind, arguments.next<double>());
      else if (kind == 'p') output += formatted(start + kind, (void*)arguments.next<u64>());
      else if (kind == 's') output += formatted(start + kind, text_at(step, addresses, lane, arguments.next<u64>()).c_str());
      else output += kind == '%' ? "%" : format.substr(at, end + 1 - at);
      at = end;
    }
    counts.narrow[lane] = arguments.count;
  }
  step.put(0, counts.narrow);
}

std::string failed_assertion(const Step& step, Addresses& addresses) {
  const int lane = first_of(step.lanes);
  auto text = [&](int operand) { return text_at(step, addresses, lane, step.value(operand, lane)); };
  return text(1) + ":" + std::to_string(step.value(2, lane)) + ": " + text(3) + ": Assertion `" + text(0) + "` failed.";
}

}  // namespace ptx
