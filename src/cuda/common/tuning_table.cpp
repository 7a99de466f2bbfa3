#include "cuda/common/tuning_table.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <utility>

#include "util/files.hpp"
#include "util/text.hpp"

namespace tileattn::cuda {
namespace {

constexpr std::array<std::string_view, 2> kMasks = {"none", "causal"};
constexpr std::array<std::string_view, 3> kLengths = {"short", "medium", "long"};
constexpr std::string_view kColumns = "card | mask | lengths | config";

/// Entries are ASCII, so any other character counts as a space, as a control character does. NUL
/// does not, because it is what a crash or a wrong encoding leaves.
bool is_blank(std::string_view line) {
  return std::ranges::none_of(
      line, [](char c) { return c == '\0' || std::isgraph(c, std::locale::classic()); });
}

template <std::size_t kCount>
std::size_t index_in(const std::array<std::string_view, kCount>& words, std::string_view column,
                     std::string_view name) {
  const std::size_t index = std::ranges::find(words, letters_and_digits(column)) - words.begin();
  if (index < kCount) return index;
  std::string choices;
  for (const std::string_view word : words) choices += concat(choices.empty() ? "" : " or ", word);
  refuse(name, " is '", letters_and_digits(column).substr(0, 40), "', but it must be ", choices);
}

int read_version(std::string_view after_keyword) {
  const std::size_t start =
      std::min(after_keyword.find_first_of("-0123456789"), after_keyword.size());
  int version = 0;
  std::from_chars(after_keyword.data() + start, after_keyword.data() + after_keyword.size(),
                  version);
  if (version < 1) refuse("the version must be a whole number from 1");
  return version;
}

/// "sm_90a" and "sm_90" are one architecture.
std::string gpu_key(std::string_view text) {
  std::string key = letters_and_digits(text);
  if (key.starts_with("sm") && key.ends_with('a')) key.pop_back();
  return key;
}

}  // namespace

TuningTable::TuningTable(std::string_view bytes) {
  DecodedLines decoded = decode_lines(bytes);
  lines_ = std::move(decoded.lines);
  for (int number = 1; const std::string& line : lines_) {
    try {
      read_line(std::string_view(line).substr(0, line.find('#')), number);
    } catch (const Error& error) {
      complaints_.push_back(concat("line ", number, ": ", error.what()));
    }
    if (version_ > kVersion) {
      entries_.clear();
      complaints_ = {concat("line ", number, ": the table has version ", version_,
                            ", but this tileattn reads up to ", kVersion, "; upgrade tileattn")};
      return;
    }
    ++number;
  }
  if (!decoded.is_complete) {
    complaints_.push_back(concat("line ", lines_.size() + 1,
                                 ": cannot decode the UTF-16 from here on; save it as UTF-8"));
  }
}

void TuningTable::read_line(std::string_view line, int number) {
  if (is_blank(line)) return;
  const std::vector<std::string_view> columns = split_at(line, '|');
  if (columns.size() == 1 && letters_and_digits(line).starts_with("version")) {
    version_ = read_version(line);
    return;
  }
  if (columns.size() != 4) {
    refuse("expected the 4 columns '", kColumns, "', but found ", columns.size());
  }

  const std::string gpu = gpu_key(columns[0]);
  if (gpu.empty()) refuse("the GPU has no name");
  const bool causal = index_in(kMasks, columns[1], "the mask") == 1;
  const auto lengths = static_cast<LengthClass>(index_in(kLengths, columns[2], "the length class"));
  const Config config = Config::parse(columns[3]);
  entries_.push_back({gpu, {config.dtype(), config.d_head(), causal, lengths}, config, number});
}

const TuningTable::Entry* TuningTable::find(const ProblemClass& problem,
                                            const runtime::Gpu& gpu) const {
  if (entries_.empty()) return nullptr;  // the usual case
  for (const std::string& key : {gpu_key(gpu.name), "sm" + std::to_string(gpu.capability)}) {
    const auto entry =
        std::find_if(entries_.rbegin(), entries_.rend(), [&](const Entry& candidate) {
          return candidate.problem == problem && candidate.gpu == key;
        });
    if (entry != entries_.rend()) return &*entry;
  }
  return nullptr;
}

std::string TuningTable::text_with(const runtime::Gpu& gpu, const ProblemClass& problem,
                                   const Config& config, std::string_view comment) const {
  std::vector<bool> replaced(lines_.size());
  for (const Entry& entry : entries_) {
    replaced[entry.line - 1] = entry.problem == problem && entry.gpu == gpu_key(gpu.name);
  }
  std::string fresh = concat(gpu.name, " | ", kMasks[problem.causal ? 1 : 0], " | ",
                             kLengths[static_cast<int>(problem.lengths)], " | ", config.str(),
                             "  # ", comment, '\n');

  std::string text;
  if (version_ == 0) {
    text = concat("# tileattn tuning table: ", kColumns, "\nversion ", kVersion, '\n');
  }
  for (std::size_t index = 0; index < lines_.size(); ++index) {
    text += replaced[index] ? std::exchange(fresh, {}) : lines_[index] + '\n';
  }
  return text + fresh;
}

}  // namespace tileattn::cuda
