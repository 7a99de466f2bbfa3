// What reading a config needs in every family: text as people type and paste it.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "tileattn/dtype.hpp"

namespace tileattn {

/// Text that should hold a config.
class ConfigText {
 public:
  /// Throws if it is too long to be one.
  explicit ConfigText(std::string_view original);

  /// In lower case, with a space for each quote or kind of blank, and ASCII punctuation.
  [[nodiscard]] std::string_view plain() const { return plain_; }

  [[noreturn]] void reject(std::string_view reason) const;

 private:
  std::string_view original_;
  std::string plain_;
};

/// The words in a part of a plain text, consumed from the left.
class Words {
 public:
  Words(const ConfigText& text, std::string_view part);

  [[nodiscard]] bool done() const { return next_ == words_.size(); }

  /// Consumes the words of `phrase`, such as "opt_softmax", if they are next.
  bool accept(std::string_view phrase);

  [[nodiscard]] bool is_number() const {
    return !done() && words_[next_].find_first_not_of("0123456789") == std::string_view::npos;
  }

  int number(std::string_view field);
  bool flag(std::string_view field);
  DType dtype(std::string_view alternatives = "FP16 or BF16");

  [[noreturn]] void expected(std::string_view what) const;

 private:
  const ConfigText& text_;
  std::vector<std::string_view> words_;
  std::size_t next_ = 0;
};

}  // namespace tileattn
