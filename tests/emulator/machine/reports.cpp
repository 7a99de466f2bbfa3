#include "machine/reports.hpp"

#include <algorithm>
#include <filesystem>
#include <vector>

#include "util/text.hpp"

namespace emulator {
namespace {

using tileattn::concat;

std::string state_of(const Thread& thread) {
  if (thread.exited) return "exited";
  return concat("waiting on ", thread.waits_on, " at ", describe(thread.site));
}

}  // namespace

std::string describe(Site site) {
  const std::string file = std::filesystem::path(site.file).filename();
  return site.line == 0 ? file : concat(file, ':', site.line);
}

std::optional<std::string> report_deadlock(std::span<Warp* const> warps) {
  std::vector<const Thread*> threads;
  for (const Warp* warp : warps) {
    for (const Thread& thread : warp->lanes) threads.push_back(&thread);
  }
  if (std::ranges::all_of(threads, &Thread::exited)) return std::nullopt;

  std::string report = "deadlock";
  for (auto first = threads.begin(); first != threads.end();) {
    const std::string state = state_of(**first);
    const auto end = std::find_if(first, threads.end(), [&](const Thread* thread) {
      return thread->block != (*first)->block || state_of(*thread) != state;
    });
    report += concat("\n  block ", (*first)->block->index, ", threads ", (*first)->index, '-',
                     end[-1]->index, ": ", state);
    first = end;
  }
  return report;
}

}  // namespace emulator
