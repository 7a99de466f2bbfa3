#include "core/config/words.hpp"

#include <algorithm>
#include <charconv>
#include <span>

#include "util/ascii.hpp"
#include "util/text.hpp"

namespace tileattn {
namespace {

constexpr std::string_view kExample =
    "(FP16, 128, 64, 64, 4): async+eager+swizzled+load_0_2_2_tiles+buffer+opt_softmax";
constexpr std::size_t kLongestText = 4096;

struct Lookalikes {
  std::string_view first;  // UTF-8 sorts as its code points do
  std::string_view last;
  std::string_view plain;
};

constexpr Lookalikes kLookalikes[] = {
    {"\t", "\r", " "},
    {"\"", "\"", " "},
    {"'", "'", " "},
    {"`", "`", " "},
    {"\u00a0", "\u00a0", " "},    // no-break space
    {"\u00ab", "\u00ab", " "},    // opening guillemet
    {"\u00ad", "\u00ad", ""},     // soft hyphen
    {"\u00bb", "\u00bb", " "},    // closing guillemet
    {"\u2000", "\u200a", " "},    // typographic spaces
    {"\u200b", "\u200f", ""},     // marks of zero width
    {"\u2018", "\u201f", " "},    // curly quotes
    {"\u2026", "\u2026", "..."},  // ellipsis
    {"\u2028", "\u202f", " "},    // line ends, direction marks, narrow no-break space
    {"\u2060", "\u2060", ""},     // word joiner
    {"\u3000", "\u3000", " "},    // ideographic space
    {"\ufeff", "\ufeff", ""},     // byte order mark
    {"\uff08", "\uff08", "("},    // full-width punctuation
    {"\uff09", "\uff09", ")"},
    {"\uff0b", "\uff0b", "+"},
    {"\uff0c", "\uff0c", ","},
    {"\uff1a", "\uff1a", ":"},
};

std::string without_lookalikes(std::string_view text) {
  std::string plain;
  while (!text.empty()) {
    const auto* found = std::ranges::find_if(kLookalikes, [&](const Lookalikes& range) {
      const std::string_view character = text.substr(0, range.first.size());
      return range.first <= character && character <= range.last;
    });
    const bool is_lookalike = found != std::end(kLookalikes);
    plain += is_lookalike ? found->plain : text.substr(0, 1);
    text.remove_prefix(std::min(text.size(), is_lookalike ? found->first.size() : 1));
  }
  return plain;
}

std::vector<std::string_view> split_words(std::string_view text) {
  constexpr std::string_view kSeparators = " ()[],;:+_|\\";
  std::vector<std::string_view> words;
  for (auto start = text.find_first_not_of(kSeparators); start != std::string_view::npos;) {
    // A hyphen joins two words, but a word may start with a minus sign.
    const auto end = std::min(text.find_first_of(kSeparators, start), text.find('-', start + 1));
    words.push_back(text.substr(start, end - start));
    start = end < text.size() ? text.find_first_not_of(kSeparators, end + 1) : end;
  }
  return words;
}

}  // namespace

ConfigText::ConfigText(std::string_view original) : original_(original) {
  if (original.size() > kLongestText) {
    refuse("config is ", original.size(), " characters long; the limit is ", kLongestText);
  }
  if (original.find('\0') != std::string_view::npos) {
    refuse("cannot read a config that holds NUL characters; if it is UTF-16, save it as UTF-8");
  }
  plain_ = lower_case(without_lookalikes(original));
}

void ConfigText::reject(std::string_view reason) const {
  refuse("cannot read config '", original_, "': ", reason, ". A config looks like ", kExample);
}

Words::Words(const ConfigText& text, std::string_view part)
    : text_(text), words_(split_words(part)) {}

bool Words::accept(std::string_view phrase) {
  const std::vector<std::string_view> wanted = split_words(phrase);
  if (std::ranges::mismatch(wanted, std::span(words_).subspan(next_)).in1 != wanted.end()) {
    return false;
  }
  next_ += wanted.size();
  return true;
}

int Words::number(std::string_view field) {
  int value = 0;
  const std::string_view word = done() ? std::string_view() : words_[next_];
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
  if (error != std::errc() || end != word.data() + word.size()) {
    expected(concat("a number for ", field));
  }
  ++next_;
  return value;
}

bool Words::flag(std::string_view field) {
  if (accept("true") || accept("1")) return true;
  if (accept("false") || accept("0")) return false;
  expected(concat("true or false for ", field));
}

DType Words::dtype(std::string_view alternatives) {
  for (const char* name : {"fp16", "f16", "half", "float16", "torch.float16"}) {
    if (accept(name)) return DType::fp16;
  }
  for (const char* name : {"bf16", "bfloat16", "torch.bfloat16"}) {
    if (accept(name)) return DType::bf16;
  }
  expected(alternatives);
}

void Words::expected(std::string_view what) const {
  text_.reject(concat("expected ", what, ", but found ",
                      done() ? "the end" : concat("'", words_[next_], "'")));
}

}  // namespace tileattn
