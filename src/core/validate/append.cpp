#include <tuple>
#include <variant>

#include "core/describe.hpp"
#include "core/scales.hpp"
#include "core/validate/paging.hpp"
#include "core/views.hpp"

namespace tileattn {
namespace {

constexpr std::int64_t kGpuLargestToken = std::int64_t{1} << 30;

void check_token_dtype(Argument name, const ConstView& view) {
  const DType dtype = view.dtype;
  if (dtype == DType::fp32 ? on_gpu(view) : !is_floating_point(dtype) && dtype != DType::e4m3) {
    refuse_type(name, " has dtype ", dtype,
                ", but it must be fp16, bf16, e4m3 or, on the CPU, fp32");
  }
}

void check_cache_pair(const ConstView& k_cache, const ConstView& v_cache, bool has_pages) {
  const std::string_view axes =
      has_pages ? "(pages, page_size, kv_heads, dim)" : "(batch, capacity, kv_heads, dim)";
  check_view("k_cache", k_cache, 4, axes);
  check_view("v_cache", v_cache, 4, axes);
  check_token_dtype("k_cache", k_cache);
  check_alike("v_cache", v_cache, "k_cache", k_cache);
  const Axes& shape = k_cache.shape;
  const std::int64_t dim_v = v_cache.shape[3];
  if (v_cache.shape != Axes{shape[0], shape[1], shape[2], dim_v}) {
    refuse("v_cache"_arg, " has shape ", v_cache.shape,
           ", but all axes but its last must equal those of k_cache, ", shape);
  }
  if (shape[3] == 0 || dim_v == 0) {
    refuse("k_cache and v_cache have head dims ", shape[3], " and ", dim_v,
           ", but each must be at least 1");
  }
  if (on_gpu(k_cache) && shape[2] > kGpuLargestToken / std::max(shape[3], dim_v)) {
    refuse("k_cache and v_cache have shapes ", shape, " and ", v_cache.shape,
           ", but the GPU takes at most 2^30 elements a token");
  }
}

/// Checks k or v against its cache, and its leading axes against those of k.
void check_new_tokens(Argument name, const ConstView& view, const ConstView& cache,
                      const AppendCall& call) {
  const int rank = call.slots != nullptr || call.paging->cu_seqlens ? 3 : 4;
  check_view(name, view, rank,
             rank == 3 ? "(total, kv_heads, dim)" : "(batch, new, kv_heads, dim)");
  if (cache.dtype == DType::e4m3) {
    check_same_device(name, view, cache.device, "k_cache");
    check_token_dtype(name, view);
    check_alike(name, view, "k", call.k);
  } else {
    check_alike(name, view, "k_cache", call.k_cache);
  }
  Axes shape = call.k.shape;
  shape[rank - 2] = cache.shape[2];
  shape[rank - 1] = cache.shape[3];
  if (view.shape != shape) {
    refuse(name, " has shape ", view.shape, ", but it must be ", shape,
           ": the tokens of k, and the heads and head dim of ", name, "_cache");
  }
}

Strided checked_angles(Argument name, const ConstView& table, const AppendCall& call) {
  const View& k_cache = call.k_cache;
  check_view(name, table, 2, "(positions, pairs)");
  check_same_device(name, table, k_cache.device, "k_cache");
  if (table.dtype != DType::fp32 && table.dtype != call.k.dtype) {
    refuse_type(name, " has dtype ", table.dtype, ", but it must be fp32 or the dtype of k, ",
                call.k.dtype);
  }
  if (table.shape[1] > k_cache.shape[3] / 2) {
    refuse(name, " has shape ", table.shape, ", but its last axis may be at most half of the head ",
           "dim, ", k_cache.shape[3]);
  }
  require_aligned(name, table);
  return {.data = table.empty() ? nullptr : table.data,
          .dtype = table.dtype,
          .row_stride = stride_of(table, 0),
          .key_stride = stride_of(table, 1)};
}

RotaryTables checked_rotary(const Rotary& rotary, const AppendCall& call) {
  if (call.slots != nullptr) {
    refuse("rotary_cos"_arg, " is given, but ", "slots"_arg, " tell no positions; apply RoPE to ",
           "k"_arg, " yourself");
  }
  if (call.k.dtype == DType::e4m3) {
    refuse("rotary_cos"_arg, " is given, but ", "k"_arg,
           " has dtype e4m3 and is only copied; apply RoPE before you quantise it");
  }
  const auto& [cos, sin, interleaved] = rotary;
  const RotaryTables tables{.cos = checked_angles("rotary_cos", cos, call),
                            .sin = checked_angles("rotary_sin", sin, call),
                            .pairs = cos.shape[1],
                            .interleaved = interleaved,
                            .positions = cos.shape[0]};
  if (sin.shape != cos.shape) {
    refuse("rotary_sin"_arg, " has shape ", sin.shape, ", but it must equal that of rotary_cos, ",
           cos.shape);
  }
  check_alike("rotary_sin", sin, "rotary_cos", cos);
  return tables;
}

Scale checked_divisor(Argument name, const Fp8Scale& scale, Argument cache_name,
                      const AppendProblem& problem, const AppendCall& call) {
  if (problem.dtype == DType::e4m3 && !std::holds_alternative<std::monostate>(scale)) {
    refuse(name, " is given, but ", "k"_arg, " and ", "v"_arg,
           " have dtype e4m3 and are only copied; pass it to attention_paged alone");
  }
  const auto batch = call.slots == nullptr ? std::optional(problem.requests.batch) : std::nullopt;
  return checked_fp8_scale(
      name, scale, {cache_name, problem.cache_dtype, problem.device, batch, problem.kv_heads});
}

void check_written_cache(Argument name, const ConstView& cache, const AppendCall& call) {
  require_addressable(name, cache);
  check_apart_from_itself(name, cache);
  check_apart(name, cache, "k", call.k);
  check_apart(name, cache, "v", call.v);
  if (call.paging != nullptr) check_apart_from_paging(name, cache, *call.paging, kNewKeyNames);
  if (call.slots != nullptr) check_apart(name, cache, "slots", call.slots->indices);
  if (const auto* scale = std::get_if<ConstView>(&call.options.k_scale)) {
    check_apart(name, cache, "k_scale", *scale);
  }
  if (const auto* scale = std::get_if<ConstView>(&call.options.v_scale)) {
    check_apart(name, cache, "v_scale", *scale);
  }
  if (const std::optional<Rotary>& rotary = call.options.rotary) {
    check_apart(name, cache, "rotary_cos", rotary->cos);
    check_apart(name, cache, "rotary_sin", rotary->sin);
  }
}

}  // namespace

AppendProblem check_append(const AppendCall& call) {
  const auto& [k_cache, v_cache, k, v, options, paging, slots, has_values] = call;
  check_cache_pair(k_cache, v_cache, slots != nullptr || paging->page_table);
  check_new_tokens("k", k, k_cache, call);
  check_new_tokens("v", v, v_cache, call);
  AppendProblem problem{.dtype = k.dtype,
                        .cache_dtype = k_cache.dtype,
                        .device = k_cache.device,
                        .kv_heads = k_cache.shape[2],
                        .dim = k_cache.shape[3],
                        .dim_v = has_values ? v_cache.shape[3] : 0,
                        .k = rows_of(k),
                        .v = rows_of(v),
                        .k_cache = rows_of(k_cache),
                        .v_cache = rows_of(v_cache)};
  if (slots != nullptr) {
    std::tie(problem.requests, problem.slots) = check_slots(*slots, k, k_cache);
  } else {
    problem.requests = check_paging(*paging, k, k_cache, kNewKeyNames);
  }
  problem.k_scale = checked_divisor("k_scale", options.k_scale, "k_cache", problem, call);
  if (!has_values && !std::holds_alternative<std::monostate>(options.v_scale)) {
    refuse("v_scale"_arg, " is given, but there is no ", "v"_arg, "; ", "k_scale"_arg,
           " scales the whole of ", "k"_arg);
  }
  problem.v_scale = checked_divisor("v_scale", options.v_scale, "v_cache", problem, call);
  if (options.rotary) problem.rotary = checked_rotary(*options.rotary, call);
  check_written_cache("k_cache", k_cache, call);
  if (!has_values) return problem;
  if (problem.v_cache == problem.k_cache && !k_cache.empty()) {
    refuse("v_cache"_arg, " begins where ", "k_cache"_arg, " does; for a latent cache, give no ",
           "v_cache"_arg, " and no ", "v"_arg);
  }
  check_written_cache("v_cache", v_cache, call);
  check_apart("v_cache", v_cache, "k_cache", k_cache);
  return problem;
}

}  // namespace tileattn
