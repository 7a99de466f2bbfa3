#include "core/describe.hpp"
#include "core/validate/paging.hpp"
#include "core/views.hpp"

namespace tileattn {
namespace {

constexpr std::int64_t kGpuLargestToken = std::int64_t{1} << 30;

void check_cache_pair(const ConstView& k_cache, const ConstView& v_cache, bool has_table) {
  const std::string_view axes =
      has_table ? "(pages, page_size, kv_heads, dim)" : "(batch, capacity, kv_heads, dim)";
  check_view("k_cache", k_cache, 4, axes);
  check_view("v_cache", v_cache, 4, axes);
  const DType dtype = k_cache.dtype;
  if (!is_floating_point(dtype) || (dtype == DType::fp32 && on_gpu(k_cache))) {
    refuse_type("k_cache"_arg, " has dtype ", dtype,
                ", but it must be fp16, bf16 or, on the CPU, fp32");
  }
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
  const int rank = call.paging.cu_seqlens ? 3 : 4;
  check_view(name, view, rank,
             rank == 3 ? "(total, kv_heads, dim)" : "(batch, new, kv_heads, dim)");
  check_alike(name, view, "k_cache", call.k_cache);
  Axes shape = call.k.shape;
  shape[rank - 2] = cache.shape[2];
  shape[rank - 1] = cache.shape[3];
  if (view.shape != shape) {
    refuse(name, " has shape ", view.shape, ", but it must be ", shape,
           ": the tokens of k, and the heads and head dim of ", name, "_cache");
  }
}

Strided checked_angles(Argument name, const ConstView& table, const ConstView& k_cache) {
  check_view(name, table, 2, "(positions, pairs)");
  check_same_device(name, table, k_cache.device, "k_cache");
  if (table.dtype != DType::fp32 && table.dtype != k_cache.dtype) {
    refuse_type(name, " has dtype ", table.dtype, ", but it must be fp32 or the dtype of k_cache, ",
                k_cache.dtype);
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

RotaryTables checked_rotary(const Rotary& rotary, const ConstView& k_cache) {
  const auto& [cos, sin, interleaved] = rotary;
  const RotaryTables tables{.cos = checked_angles("rotary_cos", cos, k_cache),
                            .sin = checked_angles("rotary_sin", sin, k_cache),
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

void check_written_cache(Argument name, const ConstView& cache, const AppendCall& call) {
  require_addressable(name, cache);
  check_apart_from_itself(name, cache);
  check_apart(name, cache, "k", call.k);
  check_apart(name, cache, "v", call.v);
  check_apart_from_paging(name, cache, call.paging, kNewKeyNames);
  if (const std::optional<Rotary>& rotary = call.options.rotary) {
    check_apart(name, cache, "rotary_cos", rotary->cos);
    check_apart(name, cache, "rotary_sin", rotary->sin);
  }
}

}  // namespace

AppendProblem check_append(const AppendCall& call) {
  const auto& [k_cache, v_cache, k, v, paging, options] = call;
  check_cache_pair(k_cache, v_cache, paging.page_table.has_value());
  check_new_tokens("k", k, k_cache, call);
  check_new_tokens("v", v, v_cache, call);
  AppendProblem problem{.dtype = k_cache.dtype,
                        .cache_dtype = k_cache.dtype,
                        .device = k_cache.device,
                        .requests = check_paging(paging, k, k_cache, kNewKeyNames),
                        .kv_heads = k_cache.shape[2],
                        .dim = k_cache.shape[3],
                        .dim_v = v_cache.shape[3],
                        .k = rows_of(k),
                        .v = rows_of(v),
                        .k_cache = rows_of(k_cache),
                        .v_cache = rows_of(v_cache)};
  if (options.rotary) problem.rotary = checked_rotary(*options.rotary, k_cache);
  check_written_cache("k_cache", k_cache, call);
  check_written_cache("v_cache", v_cache, call);
  check_apart("v_cache", v_cache, "k_cache", k_cache);
  return problem;
}

}  // namespace tileattn
