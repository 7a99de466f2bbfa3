// Refusals that keep the names of arguments apart from their other text, so that an adapter can put
// in the names that its own callers know.
#pragma once

#include <concepts>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "util/text.hpp"

namespace tileattn {

/// The name of an argument, as a part of a message.
struct Argument {
  template <std::convertible_to<std::string_view> Text>
  constexpr Argument(const Text& text) : name(text) {}

  friend std::ostream& operator<<(std::ostream& text, Argument argument) {
    return text << argument.name;
  }

  std::string_view name;
};

constexpr Argument operator""_arg(const char* name, std::size_t size) {
  return std::string_view(name, size);
}

class Refusal : public Error {
 public:
  template <class... Rest>
  Refusal(Kind kind, Argument at_fault, const Rest&... rest)
      : Error(kind, concat(at_fault, rest...)) {
    add(at_fault);
    (add(rest), ...);
  }

  /// The message as names and text in turn. The first is the name of the argument at fault.
  [[nodiscard]] const std::vector<std::string>& parts() const { return *parts_; }

 private:
  void add(Argument argument) { parts_->insert(parts_->end(), {std::string(argument.name), ""}); }
  void add(const auto& text) { parts_->back() += concat(text); }

  // Shared, because copying an exception must not throw.
  std::shared_ptr<std::vector<std::string>> parts_ = std::make_shared<std::vector<std::string>>();
};

template <class... Rest>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const Argument& at_fault, const Rest&... rest) {
  throw Refusal(Error::Kind::value, at_fault, rest...);
}

template <class... Rest>
[[noreturn, gnu::cold, gnu::noinline]] void refuse_type(const Argument& at_fault,
                                                        const Rest&... rest) {
  throw Refusal(Error::Kind::type, at_fault, rest...);
}

}  // namespace tileattn
