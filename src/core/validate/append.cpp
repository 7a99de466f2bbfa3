#include <array>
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

/// What messages call the RoPE tables, and the tokens that they rotate.
struct RotaryNames {
  Argument cos, sin, tokens;
};

RotaryTables checked_tables(const Rotary& rotary, const ConstView& tokens, RotaryNames names) {
  const std::int64_t dim = tokens.shape[tokens.shape.rank() - 1];
  const auto checked_angles = [&](Argument name, const ConstView& table) {
    check_view(name, table, 2, "(positions, pairs)");
    check_same_device(name, table, tokens.device, names.tokens);
    if (table.dtype != DType::fp32 && table.dtype != tokens.dtype) {
      refuse_type(name, " has dtype ", table.dtype, ", but it must be fp32 or the dtype of ",
                  names.tokens, ", ", tokens.dtype);
    }
    if (table.shape[1] > dim / 2) {
      refuse(name, " has shape ", table.shape,
             ", but its last axis may be at most half of the head dim, ", dim);
    }
    require_aligned(name, table);
    return Strided{.data = table.empty() ? nullptr : table.data,
                   .dtype = table.dtype,
                   .row_stride = stride_of(table, 0),
                   .key_stride = stride_of(table, 1)};
  };
  const auto& [cos, sin, interleaved] = rotary;
  const RotaryTables tables{.cos = checked_angles(names.cos, cos),
                            .sin = checked_angles(names.sin, sin),
                            .pairs = cos.shape[1],
                            .interleaved = interleaved,
                            .positions = cos.shape[0]};
  if (sin.shape != cos.shape) {
    refuse(names.sin, " has shape ", sin.shape, ", but it must equal that of ", names.cos, ", ",
           cos.shape);
  }
  check_alike(names.sin, sin, names.cos, cos);
  return tables;
}

RotaryTables checked_rotary(const Rotary& rotary, const AppendCall& call) {
  if (call.slots != nullptr) {
    refuse("rotary_cos"_arg, " is given, but ", "slots"_arg, " tell no positions; pass ", "k"_arg,
           " through apply_rope first");
  }
  if (call.k.dtype == DType::e4m3) {
    refuse("rotary_cos"_arg, " is given, but ", "k"_arg,
           " has dtype e4m3 and is only copied; apply RoPE before you quantise it");
  }
  return checked_tables(rotary, call.k, {"rotary_cos", "rotary_sin", "k"});
}

/// Its key_stride lies between the tokens of a sequence.
Strided checked_positions(const ConstView& positions, const ConstView& x) {
  check_well_formed("positions", positions);
  check_same_device("positions", positions, x.device, "x");
  check_index_dtype("positions", positions);
  require_aligned("positions", positions);
  const Axes tokens = x.shape.rank() == 3 ? Axes{x.shape[0]} : Axes{x.shape[0], x.shape[1]};
  const int rank = positions.shape.rank();
  std::array<std::int64_t, 2> strides{};
  for (int back = 1; back <= rank; ++back) {
    const std::int64_t size = positions.shape[rank - back];
    if (back > tokens.rank() || (size != 1 && size != tokens[tokens.rank() - back])) {
      refuse("positions"_arg, " has shape ", positions.shape,
             ", but it must broadcast to the tokens of ", "x"_arg, ", ", tokens);
    }
    strides[2 - back] = stride_of(positions, rank - back);
  }
  return {.data = positions.empty() ? nullptr : positions.data,
          .dtype = positions.dtype,
          .batch_stride = strides[0],
          .key_stride = strides[1]};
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

AppendProblem check_rope(const ConstView& x, const View& out, const ConstView& positions,
                         const Rotary& rotary) {
  const int rank = x.shape.rank() == 3 ? 3 : 4;
  check_view("x", x, rank, "(batch, seq, heads, dim) or (total, heads, dim)");
  if (x.dtype == DType::fp32 ? on_gpu(x) : !is_floating_point(x.dtype))
    refuse_type("x"_arg, " has dtype ", x.dtype,
                ", but it must be fp16, bf16 or, on the CPU, fp32");
  const std::int64_t heads = x.shape[rank - 2];
  const std::int64_t dim = x.shape[rank - 1];
  if (dim == 0 || (on_gpu(x) && heads > kGpuLargestToken / dim)) {
    refuse("x"_arg, " has shape ", x.shape,
           ", but it must have a head dim, and on a GPU at most 2^30 elements a token");
  }
  check_well_formed("out", out);
  check_alike("out", out, "x", x);
  check_shape("out", out, x.shape);
  const AppendProblem problem{.dtype = x.dtype,
                              .cache_dtype = x.dtype,
                              .device = x.device,
                              .requests = {.batch = rank == 3 ? 1 : x.shape[0],
                                           .new_tokens = x.shape[rank - 3],
                                           .capacity = 1},
                              .positions = checked_positions(positions, x),
                              .kv_heads = heads,
                              .dim = dim,
                              .k = rows_of(x),
                              .v = rows_of(x),
                              .k_cache = rows_of(out),
                              .v_cache = rows_of(out),
                              .rotary = checked_tables(rotary, x, {"cos", "sin", "x"})};
  require_addressable("x", x);
  require_addressable("out", out);
  check_apart_from_itself("out", out);
  check_apart("out", out, "x", x);
  check_apart("out", out, "positions", positions);
  check_apart("out", out, "cos", rotary.cos);
  check_apart("out", out, "sin", rotary.sin);
  return problem;
}

}  // namespace tileattn
