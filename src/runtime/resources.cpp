#include "runtime/resources.hpp"

#include <algorithm>
#include <charconv>
#include <sstream>
#include <string_view>

#include "util/text.hpp"

namespace tileattn::runtime {
namespace {

/// The largest number that stands just before `unit`, or 0. A function that was not inlined has a
/// report of its own.
int largest_count(std::string_view log, std::string_view unit) {
  int largest = 0;
  for (auto end = log.find(unit); end != std::string_view::npos; end = log.find(unit, end + 1)) {
    const std::size_t start = log.substr(0, end).find_last_not_of("0123456789") + 1;
    int count = 0;
    std::from_chars(log.data() + start, log.data() + end, count);
    largest = std::max(largest, count);
  }
  return largest;
}

/// ptxas reports a serialised wgmma pipeline or an ignored setmaxnreg as mere information, C75xx.
bool is_note(std::string_view line) {
  constexpr std::string_view kMarks[] = {": warning", "ptxas warning", "(C75", "Performance Loss"};
  return std::ranges::any_of(
      kMarks, [&](std::string_view mark) { return line.find(mark) != std::string_view::npos; });
}

}  // namespace

Resources resources_of(const Cubin& cubin) {
  Resources resources{
      .registers = largest_count(cubin.log, " registers"),
      .spill_store_bytes = largest_count(cubin.log, " bytes spill stores"),
      .spill_load_bytes = largest_count(cubin.log, " bytes spill loads"),
      .stack_bytes = std::max(largest_count(cubin.log, " bytes stack frame"),
                              largest_count(cubin.log, " bytes cumulative stack size")),
      .static_shared_bytes = largest_count(cubin.log, " bytes smem"),
      .notes = {},
  };
  if (resources.registers == 0) {
    fail("the log of ", cubin.compiler, " does not say what the kernel uses:\n", cubin.log);
  }
  std::istringstream lines(cubin.log);
  for (std::string line; std::getline(lines, line);) {
    if (is_note(line)) resources.notes.push_back(line);
  }
  return resources;
}

}  // namespace tileattn::runtime
