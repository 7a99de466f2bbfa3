#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "tileattn/config.hpp"

namespace tileattn {

/// Each filter that is left empty keeps everything.
struct PrecompileOptions {
  /// The default is the kernel cache that calls read.
  std::optional<std::filesystem::path> folder = std::nullopt;

  std::optional<DType> dtype = std::nullopt;  ///< of q; e4m3 is compiled only if it is named
  std::vector<int> head_dims = {};            ///< the larger of dim and dim_v, if they differ
  std::optional<bool> causal = std::nullopt;

  /// Compiled in place of the configs that the library would choose, and of the merge kernels.
  std::vector<Config> configs = {};

  /// Feature combinations to compile besides the plain kernels, such as "varlen+window+sinks". The
  /// words are window, softcap, alibi, sinks, bias, fp32_bias, mask, key_mask, key_range (also for
  /// a tensor of offsets), varlen, dropout, paged, key_starts, batch_invariant, key_indices, fp8_kv
  /// (e4m3 keys and values) and max_scores. An entry serves the calls that have exactly its
  /// features.
  std::vector<std::string> features = {};

  /// Adds the backward pass of the same calls.
  bool backward = false;

  /// Called on the caller's thread, at least ten times a second. It may throw to stop; finished
  /// kernels stay in the folder.
  std::function<void(int done, int total)> progress = {};
};

struct Precompiled {
  std::filesystem::path folder;
  int kernels = 0;   ///< how many were requested; the folder now holds them all
  int compiled = 0;  ///< how many of those were new
};

/// Fills a cache with every kernel that a merge, a plain call or one with the named features can
/// get on the architectures, such as "sm_80" or "H100", so that a process can run from it without
/// NVRTC. Needs no GPU, and uses every core. Throws if the folder cannot be written.
Precompiled precompile(const std::vector<std::string>& architectures,
                       const PrecompileOptions& options = {});

/// Calls `examples`. Then, for each attention call that it made on a GPU, loads on all cores the
/// kernels that the same call gets with any batch size and lengths, so that no such call waits for
/// the compiler or the disk. Returns how many kernels that is.
int warm_up(const std::function<void()>& examples);

}  // namespace tileattn
