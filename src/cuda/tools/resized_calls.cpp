// Plans a call again over a grid of batch sizes and lengths, and collects the kernels.
#include "cuda/tools/resized_calls.hpp"

#include <algorithm>
#include <tuple>
#include <utility>

#include "cuda/plan.hpp"
#include "util/threads.hpp"

namespace tileattn::cuda {
namespace {

using std::int64_t;

constexpr int64_t kLargestBatch = 1 << 14;
constexpr int64_t kMostQueries = 1 << 20;  // of all sequences
constexpr int64_t kMostKeys = 1 << 20;     // of one

/// 1, 2, 3, 4, 6, 8, 12 and so on.
std::vector<int64_t> sizes_up_to(int64_t largest) {
  std::vector<int64_t> sizes{1};
  for (int64_t size = 2; size <= largest; size *= 2) {
    sizes.push_back(size);
    if (size < largest) sizes.push_back(size + size / 2);
  }
  return sizes;
}

/// If it `is_uneven`, a packed batch has those lengths in one sequence, and a token in each other.
ProblemShape resized(ProblemShape shape, int64_t batch, int64_t queries, int64_t keys,
                     bool is_uneven = false) {
  const auto total = [&](int64_t longest) {
    if (!shape.packed()) return longest;
    return is_uneven ? longest + batch - 1 : longest * batch;
  };
  shape.batch = batch;
  shape.seq_q = total(queries);
  shape.seq_k = shape.features.paged ? keys : total(keys);
  if (shape.features.paged) {
    shape.max_seqlen_q = shape.longest_in_paged_batch();
  } else {
    if (shape.max_seqlen_q) shape.max_seqlen_q = queries;
    if (shape.max_seqlen_k) shape.max_seqlen_k = keys;
  }
  shape.has_workspace = true;
  return shape;
}

/// Returns whether it was new.
template <class T>
bool add_once(std::vector<T>& all, T one) {
  if (std::ranges::find(all, one) != all.end()) return false;
  all.push_back(std::move(one));
  return true;
}

}  // namespace

std::vector<KernelSpec> kernels_at_any_size(const LoggedCall& call) {
  const Preferences preferences = user_preferences(call.choice);
  std::vector<KernelSpec> kernels;
  const auto add = [&](ProblemShape shape) {
    Plan plan = make_plan(shape, call.gpu, preferences);
    if (plan.workspace_bytes == 0) {  // and so the caller passes none
      shape.has_workspace = false;
      plan = make_plan(shape, call.gpu, preferences);
    }
    for (const KernelSpec& kernel : possible_kernels(plan, call.gpu)) add_once(kernels, kernel);
  };
  const ProblemShape& shape = call.shape;
  const std::vector<int64_t> key_counts = sizes_up_to(kMostKeys);
  for (const int64_t batch : sizes_up_to(kLargestBatch)) {
    for (const int64_t queries : sizes_up_to(kMostQueries / batch)) {
      for (const int64_t keys : key_counts) {
        try {
          if (shape.packed()) add(resized(shape, batch, queries, keys, /*is_uneven=*/true));
          add(resized(shape, batch, queries, keys));
        } catch (const Error&) {  // a call that large would be refused
          break;
        }
      }
    }
  }
  return kernels;
}

int load_for_any_size(const std::vector<LoggedCall>& calls) {
  std::vector<std::tuple<ProblemShape, runtime::Gpu, KernelChoice>> kinds;
  std::vector<std::pair<KernelSpec, runtime::Gpu>> kernels;
  for (const LoggedCall& call : calls) {
    // A model's layers are mostly alike.
    if (!add_once(kinds, {resized(call.shape, 1, 1, 1), call.gpu, call.choice})) continue;
    for (const KernelSpec& kernel : kernels_at_any_size(call))
      add_once(kernels, {kernel, call.gpu});
  }
  const int count = static_cast<int>(kernels.size());
  const auto load = [&](int index) {
    const auto& [kernel, gpu] = kernels[index];
    std::ignore = kernel.load(gpu);
  };
  run_in_parallel(count, load, {});
  return count;
}

}  // namespace tileattn::cuda
