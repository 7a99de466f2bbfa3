// What a plan is, and what a family of kernels does to take part in one.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "cuda/common/kernel_spec.hpp"
#include "cuda/common/problem_shape.hpp"
#include "device/shared/forward_arguments.hpp"
#include "tileattn/config_space.hpp"

namespace tileattn::cuda {

/// What a launch learns only when its plan runs.
struct Call {
  const Problem& problem;
  device::ForwardProblem arguments;
  const runtime::Stream& stream;
  std::uint32_t* counter;  ///< if the plan needs one: at 0, and to be left so

  [[nodiscard]] char* workspace() const { return static_cast<char*>(problem.workspace); }

  /// In the plan of a backward pass.
  [[nodiscard]] const BackwardProblem& backward() const {
    return static_cast<const BackwardProblem&>(problem);
  }
};

struct Launch {
  KernelSpec kernel;
  std::function<void(const runtime::Kernel&, const Call&)> enqueue;
  bool overlaps_previous = false;  ///< it does its work while the kernel before it still runs
};

/// A workspace begins with the number of sequences in a large packed batch.
inline constexpr std::size_t kWorkspaceHeaderBytes = 16;

/// Of the L2. The parts of a workspace begin at multiples of it.
inline constexpr int kLineBytes = 128;

/// The kernels of a call, in order.
struct Plan {
  /// Adds so many bytes at the end of the workspace, and tells where they begin.
  std::int64_t take_workspace(std::int64_t bytes) {
    const auto start = device::round_up<std::int64_t>(
        static_cast<std::int64_t>(std::max(workspace_bytes, kWorkspaceHeaderBytes)), kLineBytes);
    workspace_bytes = start + bytes;
    return start;
  }

  ProblemShape shape;
  std::vector<Launch> launches = {};

  std::size_t workspace_bytes = 0;
  bool counts_sequences = false;
  bool needs_counter = false;
  bool checks_pages = false;  ///< its tiled kernel makes the rows of a bad request NaN

  /// Where a listed kernel finds its lists.
  std::function<device::BlockLists(const Call&)> lists_of_queries = {}, lists_of_keys = {};

  std::optional<Config> config = std::nullopt;  ///< of its forward kernel, if it has one
  std::string_view origin = {};                 ///< completes "the config was chosen by ..."
  bool is_config_forced = false;
};

class KernelFamily {
 public:
  virtual ~KernelFamily() = default;

  /// Why it cannot take the problem, completing "the family ...". Null if it can.
  [[nodiscard]] virtual const char* obstacle(const ProblemShape& shape,
                                             const runtime::Gpu& gpu) const = 0;

  /// Whether it can read the problem's KV cache, e4m3 or key_indices. If not, it gives way even
  /// where it was named.
  [[nodiscard]] virtual bool reads_inputs(const ProblemShape& /*shape*/) const { return true; }

  /// Whether it may run although the caller has named a tiled family or a config.
  [[nodiscard]] virtual bool overrides_choice(const ProblemShape& /*shape*/) const { return false; }

  /// The estimated time of the call on an H100, in microseconds. Where batch-invariant
  /// families differ in their bits, the order of their costs must not depend on the batch.
  [[nodiscard]] virtual double cost(const ProblemShape& shape, const runtime::Gpu& gpu) const = 0;

  /// Above 0 if it is to take only the requests of up to so many queries, and a tiled family the
  /// others. That family's launches are then in the plan when add_launches() is called.
  [[nodiscard]] virtual int takes_only_up_to(const ProblemShape& /*shape*/) const { return 0; }

  /// Whether taking those pays for its launches, if a tiled family could take them as well and
  /// needs `tiled_time` for the others.
  [[nodiscard]] virtual bool gains_beside(double /*tiled_time*/,
                                          const ProblemShape& /*shape*/) const {
    return true;
  }

  virtual void add_launches(Plan& plan, const runtime::Gpu& gpu) const = 0;
};

/// A thread block's tile, and what the block takes up.
struct Footprint {
  int B_r;
  int B_c;
  int threads;
  int shared_bytes;
  int blocks_per_tile = 1;
  bool is_persistent = false;
};

/// A family that callers can name and tune. In a forward pass it runs the plan's config.
class TiledFamily : public KernelFamily {
 public:
  [[nodiscard]] virtual Family name() const = 0;

  [[nodiscard]] virtual Config default_config(const ProblemClass& kind,
                                              const runtime::Gpu& gpu) const = 0;

  /// The class that its config for such a call must fit.
  [[nodiscard]] virtual ProblemClass class_for(const ProblemShape& shape) const {
    return class_of(shape);
  }

  /// The config itself, or one that leaves room for the features and suits batch invariance.
  [[nodiscard]] virtual Config adapted(const Config& config, device::Variant features) const = 0;

  /// That of a call, unless one is named or tuned.
  [[nodiscard]] virtual Config config_for(const ProblemShape& shape,
                                          const runtime::Gpu& gpu) const {
    return adapted(default_config(class_for(shape), gpu), shape.features);
  }

  /// Whether its tiles for a packed batch also suit any decodes in it: they would read K and V
  /// once, and split long requests.
  [[nodiscard]] virtual bool suits_decodes(const ProblemShape& /*shape*/,
                                           const runtime::Gpu& /*gpu*/) const {
    return false;
  }

  /// Its valid configs in a space; none if the space is another family's.
  [[nodiscard]] virtual std::vector<Config> space(Space space, DType dtype, int d_head) const = 0;
  [[nodiscard]] virtual Space widest_space() const = 0;

  /// What keeps a config off the GPU; empty if nothing does.
  [[nodiscard]] virtual std::string broken_rule(const Config& config,
                                                const runtime::Gpu& gpu) const = 0;
  [[nodiscard]] virtual Footprint footprint(const Config& config,
                                            device::Variant variant) const = 0;

  /// The forward kernels that only their costs have kept out of the plan, for precompiling.
  [[nodiscard]] virtual std::vector<KernelSpec> alternatives(const Plan& /*plan*/,
                                                             const runtime::Gpu& /*gpu*/) const {
    return {};
  }

 protected:
  [[nodiscard]] KernelSpec forward_kernel(const KernelTemplate& kind, const Config& config,
                                          device::Variant variant) const {
    const Footprint block = footprint(config, variant);
    return {.kind = &kind,
            .config = config,
            .variant = variant,
            .threads = block.threads,
            .shared_bytes = block.shared_bytes};
  }
};

/// The default configs were measured on this kind of GPU, and follow a rule of thumb on others.
inline bool has_measured_defaults(const runtime::Gpu& gpu) { return gpu.capability == 90; }

/// The bytes of registers that a bias and a mask take for each score. Two flags take a register.
constexpr int operand_bytes_per_score(device::Variant features) {
  const int of_bias = features.bias == device::Bias::fp32 ? 4 : 2;
  return (features.bias == device::Bias::none ? 0 : of_bias) +
         (features.mask == device::Mask::per_score ? 2 : 0);
}

/// Builds a space as a product: replaces each candidate by one for each value of a field.
template <class Fields, class Value>
void vary(std::vector<Fields>& candidates, Value Fields::* field,
          std::initializer_list<Value> values) {
  for (Fields candidate : std::exchange(candidates, {})) {
    for (const Value value : values) {
      candidate.*field = value;
      candidates.push_back(candidate);
    }
  }
}

}  // namespace tileattn::cuda
