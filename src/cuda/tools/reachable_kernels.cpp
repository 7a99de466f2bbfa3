// Plans a call of every kind, under every preference, and collects the kernels.
#include "cuda/tools/reachable_kernels.hpp"

#include <algorithm>
#include <iterator>
#include <unordered_set>
#include <utility>

#include "core/describe.hpp"
#include "cuda/backend.hpp"
#include "cuda/families.hpp"
#include "cuda/plan.hpp"
#include "cuda/tools/typical_shapes.hpp"
#include "device/shared/decode_arguments.hpp"
#include "device/shared/short_arguments.hpp"
#include "device/shared/variant.hpp"
#include "util/text.hpp"

namespace tileattn::cuda {
namespace {

using Shapes = std::vector<ProblemShape>;

/// Enough to fill any GPU without KV splits.
constexpr int kManyGroups = 1024;
constexpr std::initializer_list<int> kPowersOfTwo{2, 4, 8, 16, 32, device::DecodeConfig::kMostRows};

/// The head dims of the filter that get this tile width.
std::vector<int> head_dims_within(int d_head, const PrecompileOptions& filters) {
  if (filters.head_dims.empty()) return {d_head};
  std::vector<int> dims;
  for (const int dim : filters.head_dims) {
    if (device::native_head_dim(dim) != d_head) continue;
    dims.push_back(dim);
  }
  return dims;
}

bool passes(const ProblemClass& kind, const PrecompileOptions& filters) {
  const bool has_dtype =
      filters.dtype ? filters.dtype == kind.dtype
                    : kind.dtype != DType::e4m3 ||
                          std::ranges::count(filters.configs, kind.dtype, &Config::dtype) > 0;
  return has_dtype && !head_dims_within(kind.d_head, filters).empty();
}

/// Keeps each shape, and adds a copy that is changed by each of the values.
template <class Value, class Change>
void branch(Shapes& shapes, std::initializer_list<Value> values, Change change) {
  for (const ProblemShape& shape : Shapes(shapes)) {
    for (const Value& value : values) {
      ProblemShape changed = shape;
      change(changed, value);
      if (changed != shape) shapes.push_back(changed);
    }
  }
}

/// One for each way in which the forward passes of a class may need different kernels.
Shapes shapes_of(const ProblemClass& kind, const PrecompileOptions& filters) {
  Shapes shapes;
  for (const int dim : head_dims_within(kind.d_head, filters)) {
    ProblemShape plain = typical_shape(kind);
    plain.dim = dim;
    plain.dim_v = std::min(dim, device::kLargestValueDim);
    shapes.push_back(plain);
    for (const std::string& words : filters.features) shapes.push_back(with_features(plain, words));
  }
  const auto has_dropout = [](const ProblemShape& shape) { return shape.features.dropout; };
  if (filters.dtype == DType::e4m3 && std::ranges::any_of(shapes, has_dropout))
    refuse("features has dropout, but no call has both dtype e4m3 and dropout");
  std::erase_if(shapes, [&](const ProblemShape& shape) {
    const bool may_have_right_side = kind.causal && shape.lookback;  // which counts as causal
    return (filters.causal.value_or(kind.causal) != kind.causal && !may_have_right_side) ||
           (shape.has_fp8_keys() && shape.features.dropout);
  });

  using Widths = std::pair<std::int64_t, std::int64_t>;
  constexpr int kAny = device::kLargestHeadDim;
  branch<Widths>(shapes,
                 {{kAny, device::kSlimValueColumns},
                  {kAny, device::kHeadDimStep},
                  {device::kHeadDimStep, kAny}},
                 [](ProblemShape& shape, Widths most) {
                   shape.dim = std::min(shape.dim, most.first);
                   shape.dim_v = std::min(shape.dim_v, most.second);
                 });
  for (ProblemShape& shape : shapes) shape = shape.padded();
  branch(shapes, {true},
         [](ProblemShape& shape, bool on) { shape.is_latent = on && shape.may_be_latent(); });
  if (kind.dtype == DType::e4m3)
    branch(shapes, {DType::fp16}, [](ProblemShape& shape, DType of_out) { shape.dtype = of_out; });
  branch(shapes, {true}, [](ProblemShape& shape, bool is_negative) {
    device::Variant& on = shape.features;
    on.scales_first = is_negative && !on.softcap && on.bias == device::Bias::none;
  });
  return shapes;
}

/// The backward pass of the shape, and that of a large batch which shares any bias.
Shapes backward_calls(const ProblemShape& shape) {
  ProblemShape large = backward_of(shape);
  large.batch = kManyGroups;
  large.batch_shares_bias = large.d_bias_sums[0] = large.wants_d_bias;
  return {backward_of(shape), large};
}

/// The same kind of call with other sizes and, if asked for, in training.
Shapes calls_like(const ProblemShape& shape, bool backward) {
  Shapes calls{shape};
  ProblemShape many = shape;
  many.is_typical = false;
  many.heads = many.kv_heads = kManyGroups;
  const bool may_list = shape.features.mask == device::Mask::per_score;  // if many heads share it
  ProblemShape listed = many;
  listed.seq_q = listed.seq_k = 1 << 13;
  if (may_list) calls.push_back(listed);
  if (shape.features.paged || shape.packed()) calls.push_back(many);
  if (shape.features.paged && shape.packed()) {  // the decode kernel's tiles follow the group
    branch(calls, kPowersOfTwo,
           [](ProblemShape& call, int group) { call.heads = group * call.kv_heads; });
  }
  ProblemShape folded = shape;  // a few tiles of a whole group, on many keys
  folded.is_typical = false;
  folded.heads = 8;
  folded.seq_q = 2 * device::DecodeConfig::kMostRows;
  folded.seq_k = 1 << 16;
  folded.lookback = shape.lookback ? std::optional(folded.seq_k) : std::nullopt;
  calls.push_back(folded);
  ProblemShape long_rows = shape;  // of the same class, for the sums in fp16
  long_rows.seq_k = folded.seq_k;
  long_rows.lookback = folded.lookback;
  const bool is_fp16 = shape.dtype == DType::fp16;
  if (is_fp16) calls.push_back(long_rows);
  if (shape.features.fp8 == device::Fp8::kv)  // a large group widens its keys beforehand
    calls.emplace_back(folded).heads = kManyGroups;
  if (shape.features.paged)
    branch(calls, {false}, [](ProblemShape& call, bool on) { call.has_aligned_pages = on; });
  ProblemShape tiny = many;  // many sequences of a few tokens
  tiny.batch = 1 << 16;
  tiny.seq_q = 4 * tiny.batch;
  if (!shape.features.paged) tiny.seq_k = tiny.seq_q;
  tiny.heads = tiny.kv_heads = 1;
  if (shape.packed()) calls.push_back(tiny);
  if (backward && !shape.features.paged) {
    calls.push_back(for_training(shape));
    calls.push_back(for_training(folded));
    if (is_fp16) calls.insert(calls.end(), {for_training(long_rows), backward_of(long_rows)});
    if (shape.packed()) calls.insert(calls.end(), {for_training(many), for_training(tiny)});
    if (may_list) calls.insert(calls.end(), {for_training(listed), backward_of(listed)});
    ProblemShape huge = shape;  // whose later heads are prepared beside the first
    huge.heads = huge.kv_heads = 16 * kManyGroups;
    calls.push_back(backward_of(huge));
    std::ranges::copy(backward_calls(shape), std::back_inserter(calls));
    calls.emplace_back(backward_of(shape)).seq_q = 0;  // it still has gradients to zero
  }
  return calls;
}

/// Each size that the tiles of the decode family and of the short family can have. Which of these
/// calls they win depends on other sizes, so their costs are not asked.
Shapes small_calls_like(ProblemShape shape, bool backward) {
  using device::ShortConfig;
  shape.batch = std::max<std::int64_t>(shape.batch, 3);  // fewer tiles may give way to smaller ones
  shape.seq_q = 1;
  if (shape.packed()) shape.max_seqlen_q = 1;
  Shapes calls{shape};
  if (!shape.packed())
    branch(calls, kPowersOfTwo, [](ProblemShape& call, int queries) { call.seq_q = queries; });
  branch(calls, kPowersOfTwo, [](ProblemShape& call, int group) { call.heads = group; });
  if (shape.features.invariant)  // a large batch has no loader warps
    branch(calls, {kManyGroups}, [](ProblemShape& call, int batch) { call.batch = batch; });
  if (shape.seq_k > ShortConfig::kMostKeys) return calls;

  shape.is_typical = false;
  for (shape.seq_k = ShortConfig::kStep; shape.seq_k <= ShortConfig::kMostKeys;
       shape.seq_k += ShortConfig::kStep) {
    calls.push_back(shape);
    if (!backward || shape.features.paged) continue;
    calls.push_back(for_training(shape));
    std::ranges::copy(backward_calls(shape), std::back_inserter(calls));
  }
  return calls;
}

/// The plan of each family that is not tiled, and that could run the whole call.
std::vector<Plan> special_plans(const ProblemShape& call, const runtime::Gpu& gpu,
                                const Preferences& preferences) {
  std::vector<Plan> plans;
  for (const KernelFamily* family : families()) {
    const bool is_allowed = !preferences.family() || family->overrides_choice(call);
    if (dynamic_cast<const TiledFamily*>(family) == nullptr && is_allowed &&
        family->obstacle(call, gpu) == nullptr && family->takes_only_up_to(call) == 0) {
      family->add_launches(plans.emplace_back(Plan{call}), gpu);
    }
  }
  return plans;
}

/// Also the defaults of each family, because the process that runs may lack this one's table and
/// variables, and a call may have strides or pages that only some family takes.
std::vector<Preferences> possible_preferences(const PrecompileOptions& filters) {
  std::vector<Preferences> all(filters.configs.begin(), filters.configs.end());
  if (!all.empty()) return all;
  all = {{}, {.table = &user_tuning_table()}};
  for (const TiledFamily* family : tiled_families()) all.push_back({family->name()});
  try {
    all.push_back(user_preferences());
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): TILEATTN_CONFIG is for other calls
  }
  return all;
}

bool can_run(const ProblemShape& shape, const runtime::Gpu& gpu, const Preferences& preferences) {
  if (const auto* config = std::get_if<Config>(&preferences.choice)) {
    return family_named(config->family()).class_for(shape).fits(*config) &&
           broken_rule_on(gpu, *config).empty();
  }
  const auto* family = std::get_if<Family>(&preferences.choice);
  return std::min(shape.d_head(), device::kLargestValueDim) <= widest_head_on(gpu) &&
         (family == nullptr || family_named(*family).obstacle(shape, gpu) == nullptr);
}

Config default_config(int d_head, const runtime::Gpu& gpu) {
  return tiled_config(typical_shape({.d_head = d_head}), gpu);
}

void check_filters(const PrecompileOptions& filters, const std::vector<ProblemClass>& kinds,
                   const runtime::Gpu& gpu) {
  if (filters.dtype == DType::fp32)
    refuse("dtype is fp32, but GPU kernels take fp16, bf16 or e4m3");
  for (const int dim : filters.head_dims) {
    if (device::native_head_dim(dim) == 0) {
      refuse("a head dim is ", dim, ", but GPU kernels take 1 to ", device::kLargestHeadDim);
    }
    if (dim > 256 && widest_head_on(gpu) == 256) {
      refuse("a head dim is ", dim, ", but the shared memory of the ", gpu.name,
             " holds tiles only up to 256");
    }
  }
  for (const Config& config : filters.configs) {
    require_runnable(config, gpu);
    if (std::ranges::none_of(kinds, [&](const auto& kind) { return kind.fits(config); })) {
      refuse("config ", config.str(), " is not for the dtype and head dims that were asked for");
    }
  }
}

std::vector<KernelSpec> merges_and_appends(std::optional<DType> only, bool has_fp8) {
  std::vector<KernelSpec> kernels;
  for (const DType dtype : {DType::fp16, DType::bf16, DType::fp32}) {
    const bool serves_e4m3 = only == DType::e4m3 && dtype != DType::fp32;
    if (only.value_or(dtype) != dtype && !serves_e4m3) continue;
    for (const bool is_vectorised : {true, false})
      kernels.push_back(merge_kernel(dtype, is_vectorised));
    if (dtype == DType::fp32) continue;
    kernels.push_back(append_kernel(dtype));
    if (has_fp8) kernels.push_back(append_kernel(dtype, /*quantises=*/true));
  }
  return kernels;
}

}  // namespace

std::vector<KernelSpec> reachable_kernels(const runtime::Gpu& gpu,
                                          const PrecompileOptions& filters) {
  std::vector<ProblemClass> kinds = all_problem_classes();
  std::erase_if(kinds, [&](const ProblemClass& kind) { return !passes(kind, filters); });
  check_filters(filters, kinds, gpu);

  std::vector<KernelSpec> kernels;
  const bool has_fp8 = filters.dtype == DType::e4m3 ||
                       std::ranges::any_of(filters.features, [](const std::string& words) {
                         return with_features({}, words).has_fp8_keys();
                       });
  if (filters.configs.empty()) kernels = merges_and_appends(filters.dtype, has_fp8);
  std::unordered_set<KernelSpec, decltype([](const KernelSpec& spec) { return spec.hash(); })> seen;
  const auto add = [&](const Plan& plan) {
    for (const KernelSpec& kernel : possible_kernels(plan, gpu)) {
      if (seen.insert(kernel).second) kernels.push_back(kernel);
    }
  };
  for (const Preferences& preferences : possible_preferences(filters)) {
    for (const ProblemClass& kind : kinds) {
      for (const ProblemShape& shape : shapes_of(kind, filters)) {
        if (!can_run(shape, gpu, preferences)) continue;
        const bool backward = filters.backward && !shape.has_fp8_keys() && !shape.features.sparse &&
                              !shape.is_latent && shape.dim <= device::kLargestValueDim;
        for (const auto& call : calls_like(shape, backward)) add(make_plan(call, gpu, preferences));
        for (const auto& call : small_calls_like(shape, backward))
          std::ranges::for_each(special_plans(call, gpu, preferences), add);
      }
    }
  }
  return kernels;
}

int widest_head_on(const runtime::Gpu& gpu) {
  constexpr int kWidest = device::kLargestValueDim;
  return broken_rule_on(gpu, default_config(kWidest, gpu)).empty() ? kWidest : 256;
}

}  // namespace tileattn::cuda
