// Reading a config from the forms that docs/tuning.md lists. The text is put in lower case first.
#include <algorithm>
#include <optional>
#include <set>
#include <stdexcept>

#include "core/config/fields.hpp"
#include "util/text.hpp"

namespace tileattn {
namespace {

constexpr std::size_t kLongestConfig = 4096;
constexpr auto kNotFound = std::string_view::npos;

/// parse_config() adds the text to the reason.
struct SyntaxError : std::runtime_error {
  explicit SyntaxError(const auto&... reason) : std::runtime_error(concat(reason...)) {}
};

/// The tokens of a text, consumed from the left.
class Tokens {
 public:
  explicit Tokens(std::string_view text) : rest_(text) { pop(); }

  [[nodiscard]] bool done() const { return front_.empty(); }
  [[nodiscard]] std::string_view front() const { return front_; }

  void pop() {
    const auto begin = std::ranges::find_if_not(rest_, is_separator);
    const auto end = std::find_if(begin, rest_.end(), is_separator);
    front_ = {begin, end};
    rest_ = {end, rest_.end()};
  }

  /// Consumes the tokens of `phrase` if they are next.
  bool accept(std::string_view phrase) {
    Tokens ahead = *this;
    for (Tokens wanted(phrase); !wanted.done(); wanted.pop(), ahead.pop()) {
      if (ahead.front() != wanted.front()) return false;
    }
    *this = ahead;
    return true;
  }

  [[noreturn]] void expected(const auto&... what) const {
    throw SyntaxError("expected ", what..., ", but found ",
                      done() ? "the end" : concat("'", front_, "'"));
  }

 private:
  /// A config is ASCII, so anything else is some kind of space or quote.
  static bool is_separator(char c) {
    return !std::isgraph(c, std::locale::classic()) ||
           std::string_view("(),:;=+_\"'`").find(c) != kNotFound;
  }

  std::string_view front_;
  std::string_view rest_;
};

// These also take the casts that a demangler prints.

void read_value(Tokens& tokens, std::string_view field, int& value) {
  tokens.accept("(int)");
  const std::optional<int> number = parse_int(tokens.front());
  if (!number) tokens.expected("a number for ", field);
  value = *number;
  tokens.pop();
}

void read_value(Tokens& tokens, std::string_view field, bool& value) {
  tokens.accept("(bool)");
  value = tokens.accept("true") || tokens.accept("1");
  if (!value && !tokens.accept("false") && !tokens.accept("0")) {
    tokens.expected("true or false for ", field);
  }
}

void read_value(Tokens& tokens, std::string_view /*field*/, DType& value) {
  tokens.accept("tileattn::");
  const bool is_cpp = tokens.accept("dtype::");
  if (tokens.accept("fp16") || (is_cpp && tokens.accept("0"))) {
    value = DType::fp16;
  } else if (tokens.accept("bf16") || (is_cpp && tokens.accept("1"))) {
    value = DType::bf16;
  } else if (tokens.accept("e4m3") || tokens.accept("fp8") || (is_cpp && tokens.accept("6"))) {
    value = DType::e4m3;
  } else {
    tokens.expected("FP16 or BF16, or in a hopper config E4M3");
  }
}

/// Up to the first `closing`.
std::string_view enclosed(std::string_view rest, char closing) {
  const std::size_t end = rest.find(closing);
  if (end == kNotFound) throw SyntaxError("it is cut short before the closing '", closing, "'");
  return rest.substr(0, end);
}

/// Reads one config of a family, from any one form.
template <class Fields>
class ConfigReader {
 public:
  explicit ConfigReader(Fields defaults) : config_(defaults) {}

  /// `tokens` start at the dtype.
  Config short_form(Tokens tokens) {
    constexpr std::string_view kOpening = FamilyTable<Fields>::kOpening;
    for (const auto& field : kFields) set(field, field.if_absent);
    read_pattern(tokens, kOpening.substr(kOpening.find('(')), kFields.data());
    while (!tokens.done()) {
      const auto& field = field_with_word(tokens);
      set(field, 1);  // a flag has no value of its own
      read_pattern(tokens, field.word, &field);
    }
    return config_;
  }

  /// `rest` follows the prefix that all the family's kernels have.
  Config kernel_name(std::string_view rest) {
    const auto name =
        rest.substr(0, rest.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_"));
    rest.remove_prefix(name.size());
    // What is left of a shortened name could pass for another config.
    const auto is_missing = [&](const Field<Fields>& field) {
      return field.printed != Printed::if_set &&
             name.find(field.word.substr(field.word.rfind('_'))) == kNotFound;
    };
    if (rest.starts_with("..") || rest.starts_with("…") ||
        std::ranges::any_of(kFields, is_missing)) {
      throw SyntaxError("the kernel's name is cut short, so widen the profiler's column");
    }
    // The words before the dtype say which features the kernel has.
    const std::size_t dtype = std::min({name.find("fp16"), name.find("bf16"), name.find("e4m3")});
    return short_form(Tokens(dtype == kNotFound ? name : name.substr(dtype)));
  }

  /// `rest` follows the opening brace.
  Config cpp_literal(std::string_view rest) {
    if (rest.starts_with('(')) {  // a demangler casts the dtype, and leaves out trailing zeros
      for (const auto& field : kFields) set(field, 0);
    }
    return members(enclosed(rest, '}'));
  }

  /// Values between commas, in order or by name.
  Config members(std::string_view list) {
    std::vector<std::string_view> items = split_at(list, ',');
    if (Tokens(items.back()).done()) items.pop_back();
    for (const Field<Fields>* field = kFields.data(); std::string_view item : items) {
      if (const std::size_t equals = item.find('='); equals != kNotFound) {
        field = &field_named(item.substr(0, equals));
        item.remove_prefix(equals);
      }
      if (field > &kFields.back()) throw SyntaxError("it has more values than there are fields");
      Tokens tokens(item);
      read_field(tokens, *field);
      if (!tokens.done()) tokens.expected("a comma after ", field->name);
      ++field;
    }
    return config_;
  }

 private:
  static constexpr const auto& kFields = FamilyTable<Fields>::kFields;

  static const Field<Fields>& field_named(std::string_view designator) {
    for (const auto& field : kFields) {
      if (letters_and_digits(field.name) == letters_and_digits(designator)) return field;
    }
    designator.remove_prefix(designator.find('.') + 1);
    throw SyntaxError("there is no field '", trimmed(designator), "'");
  }

  static const Field<Fields>& field_with_word(const Tokens& tokens) {
    const std::string_view first = parse_int(tokens.front()) ? "#" : tokens.front();
    std::string words;
    for (const auto& field : kFields) {
      if (field.word.empty()) continue;
      if (Tokens(field.word).front() == first) return field;
      words += concat(words.empty() ? "" : ", ", field.word);
    }
    std::ranges::replace(words, '#', 'N');
    tokens.expected("one of ", words);
  }

  void set(const Field<Fields>& field, int value) {
    std::visit([&]<class T>(T Fields::* member) { config_.*member = static_cast<T>(value); },
               field.member);
  }

  void read_field(Tokens& tokens, const Field<Fields>& field) {
    if (!given_.insert(&field).second) throw SyntaxError(field.name, " is given twice");
    std::visit([&](auto member) { read_value(tokens, field.name, config_.*member); }, field.member);
  }

  void read_pattern(Tokens& tokens, std::string_view pattern, const Field<Fields>* field) {
    for (Tokens wanted(pattern); !wanted.done(); wanted.pop()) {
      if (wanted.front() == "#") {
        read_field(tokens, *field++);
      } else if (!tokens.accept(wanted.front())) {
        tokens.expected("'", wanted.front(), "'");
      }
    }
  }

  Fields config_;
  std::set<const Field<Fields>*> given_;
};

/// Calls `read` with a new reader for the family.
Config read_as(Family family, auto read) {
  return with_family(family, [&](auto defaults) { return read(ConfigReader(defaults)); });
}

std::optional<Family> accept_family(Tokens& tokens) {
  for (const Family family : kFamilies) {
    if (tokens.accept(name_of(family))) return family;
  }
  return std::nullopt;
}

/// `rest` follows "Config(".
Config read_repr(std::string_view rest) {
  std::string_view members = enclosed(rest, ')');
  Tokens tokens(members);
  const auto family = tokens.accept("family=") ? accept_family(tokens) : std::nullopt;
  if (family) members.remove_prefix(std::min(members.find(','), members.size() - 1) + 1);
  return read_as(family.value_or(kFamilies[0]),
                 [&](auto reader) { return reader.members(members); });
}

/// Looks for the forms that may stand amid other text, and keeps to the first kind that it finds.
std::optional<Config> find_config(std::string_view text) {
  std::optional<Config> found;
  const auto search = [&](std::string_view opening, auto read) {
    for (auto at = text.find(opening); at != kNotFound; at = text.find(opening, at + 1)) {
      const Config config = read(text.substr(at + opening.size()));
      if (found && *found != config) throw SyntaxError("it holds more than one config");
      found = config;
    }
  };
  for (const Family family : kFamilies) {
    search(concat("tileattn_", name_of(family), "_forward_"), [&](std::string_view rest) {
      return read_as(family, [&](auto reader) { return reader.kernel_name(rest); });
    });
  }
  if (found) return found;
  for (const Family family : kFamilies) {
    for (const char* brace : {"{", " {"}) {
      search(concat(name_of(family), "config", brace), [&](std::string_view rest) {
        return read_as(family, [&](auto reader) { return reader.cpp_literal(rest); });
      });
    }
  }
  if (!found) search("config(", read_repr);
  return found;
}

/// `openings` says what the caller accepts, for the message about a text that is no config at all.
Config parse_config(std::string_view original, std::string_view openings) {
  if (original.size() > kLongestConfig) {
    refuse("config is ", original.size(), " characters long; the limit is ", kLongestConfig);
  }
  if (original.find('\0') != kNotFound) {
    refuse("cannot read a config that holds NUL characters; if it is UTF-16, save it as UTF-8");
  }
  const std::string text = lower_case(original);
  try {
    if (const auto found = find_config(text)) return *found;
    Tokens tokens(text);
    const auto family = accept_family(tokens);
    if (!family && tokens.front() != "fp16" && tokens.front() != "bf16") tokens.expected(openings);
    return read_as(family.value_or(kFamilies[0]),
                   [&](auto reader) { return reader.short_form(tokens); });
  } catch (const SyntaxError& error) {
    refuse("cannot read config '", original, "': ", error.what(), ". A config looks like ",
           Config(AmpereConfig{.mma_double_buffer_loads = true}).str());
  }
}

}  // namespace

Config Config::parse(std::string_view text) { return parse_config(text, "FP16 or BF16"); }

KernelChoice parse_kernel_choice(std::string_view text) {
  const std::string lower = lower_case(text);
  Tokens tokens(lower);
  if (const auto family = accept_family(tokens); family && tokens.done()) return *family;

  std::string names;
  for (const Family family : kFamilies) {
    names += concat(names.empty() ? "'" : " or '", name_of(family), "'");
  }
  return parse_config(text,
                      concat("the family ", names, ", or a config that starts with FP16 or BF16"));
}

}  // namespace tileattn
