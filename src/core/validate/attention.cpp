#include "core/validate/attention.hpp"

#include <cstdint>

#include "core/describe.hpp"
#include "core/saved_layout.hpp"
#include "core/validate/functions.hpp"
#include "core/validate/paging.hpp"
#include "device/shared/variant.hpp"

namespace tileattn {
namespace {

constexpr std::int64_t kGpuLongestSequence = std::int64_t{1} << 30;

/// The rank of q, and the axes of each tensor as messages spell them.
struct Layout {
  int rank;
  std::string_view q, out, lse;
};

constexpr Layout kDense{.rank = 4,
                        .q = "(batch, seq_q, heads, dim)",
                        .out = "(batch, seq_q, heads, dim_v)",
                        .lse = "(batch, heads, seq_q)"};
constexpr Layout kPacked{.rank = 3,
                         .q = "(total_q, heads, dim)",
                         .out = "(total_q, heads, dim_v)",
                         .lse = "(heads, total_q)"};

const Layout& layout_of(const Inputs& inputs) {
  if (inputs.paging != nullptr) return inputs.paging->cu_seqlens ? kPacked : kDense;
  return inputs.packing != nullptr ? kPacked : kDense;
}

/// The same for k and v, with their names.
struct KeyLayout {
  int rank;
  Argument k_name, v_name;
  std::string_view k, v;
};

constexpr KeyLayout kDenseKeys{4, "k", "v", "(batch, seq_k, kv_heads, dim)",
                               "(batch, seq_k, kv_heads, dim_v)"};
constexpr KeyLayout kPackedKeys{3, "k", "v", "(total_k, kv_heads, dim)",
                                "(total_k, kv_heads, dim_v)"};
constexpr KeyLayout kCachedKeys{4, "k_cache", "v_cache", "(batch, capacity, kv_heads, dim)",
                                "(batch, capacity, kv_heads, dim_v)"};
constexpr KeyLayout kPagedKeys{4, "k_cache", "v_cache", "(pages, page_size, kv_heads, dim)",
                               "(pages, page_size, kv_heads, dim_v)"};

const KeyLayout& key_layout_of(const Inputs& inputs) {
  if (inputs.paging != nullptr) return inputs.paging->page_table ? kPagedKeys : kCachedKeys;
  return inputs.packing != nullptr ? kPackedKeys : kDenseKeys;
}

/// The sizes of q, k or v. A packed tensor is one sequence.
struct Sizes {
  std::int64_t batch, seq, heads, dim;
};

Sizes sizes_of(const ConstView& view) {
  const Axes& shape = view.shape;
  if (shape.rank() == kPacked.rank) return {1, shape[0], shape[1], shape[2]};
  return {shape[0], shape[1], shape[2], shape[3]};
}

void check_sizes_agree(const Inputs& inputs) {
  const KeyLayout& keys = key_layout_of(inputs);
  const bool shares_batch = inputs.packing == nullptr && inputs.paging == nullptr;
  const Sizes q = sizes_of(inputs.q);
  const Sizes k = sizes_of(inputs.k);
  const Sizes v = sizes_of(inputs.v);
  if ((shares_batch && k.batch != q.batch) || k.dim != q.dim) {
    refuse(keys.k_name, " has shape ", inputs.k.shape, ", but its ",
           shares_batch ? "batch and dim must equal those" : "dim must equal that", " of ", "q"_arg,
           ", ", inputs.q.shape, "; the axes are ", keys.k);
  }
  if (v.batch != k.batch || v.seq != k.seq || v.heads != k.heads) {
    refuse(keys.v_name, " has shape ", inputs.v.shape,
           ", but all axes but its last must equal those of ", keys.k_name, ", ", inputs.k.shape);
  }
  if (k.heads == 0 ? q.heads != 0 : q.heads % k.heads != 0) {
    refuse("q"_arg, " has ", q.heads, " heads, which is not a multiple of the ", k.heads,
           " heads of ", keys.k_name, " and ", keys.v_name, "; the axes are ", layout_of(inputs).q);
  }
  if (q.dim == 0)
    refuse("q"_arg, " has shape ", inputs.q.shape, ", but the head dim must be at least 1");
  if (v.dim == 0) {
    refuse(keys.v_name, " has shape ", inputs.v.shape, ", but the head dim must be at least 1");
  }
}

/// Also checks that q, k and v share a device.
device::Fp8 check_dtypes(const Inputs& inputs) {
  const KeyLayout& keys = key_layout_of(inputs);
  const ConstView& q = inputs.q;
  if (!is_floating_point(q.dtype) && q.dtype != DType::e4m3) {
    refuse_type("q"_arg, " has dtype ", q.dtype,
                ", but it must be fp16, bf16, e4m3 or, on the CPU, fp32");
  }
  if (inputs.k.dtype != DType::e4m3 && inputs.v.dtype != DType::e4m3) {
    if (q.dtype == DType::e4m3) {
      refuse_type(keys.k_name, " has dtype ", inputs.k.dtype, ", but ", "q"_arg,
                  " has e4m3, which needs e4m3 keys and values");
    }
    check_alike(keys.k_name, inputs.k, "q", q);
    check_alike(keys.v_name, inputs.v, "q", q);
    return device::Fp8::none;
  }
  check_same_device(keys.k_name, inputs.k, q.device);
  check_alike(keys.v_name, inputs.v, keys.k_name, inputs.k);
  if (q.dtype != DType::e4m3) return device::Fp8::kv;
  if (inputs.fp8_out != DType::fp16 && inputs.fp8_out != DType::bf16) {
    refuse_type("out"_arg, " has dtype ", inputs.fp8_out, ", but it must be fp16 or bf16, since ",
                "q"_arg, " has e4m3");
  }
  return device::Fp8::qkv;
}

void check_gpu_limits(Argument name, const ConstView& view, int largest_dim) {
  if (view.dtype == DType::fp32) {
    refuse_type(name, " has dtype fp32, but the GPU takes fp16 and bf16; convert the inputs");
  }
  const Sizes sizes = sizes_of(view);
  if (sizes.dim > largest_dim) {
    refuse(name, " has head dim ", sizes.dim, ", but the GPU takes at most ", largest_dim);
  }
  if (sizes.seq > kGpuLongestSequence) {
    refuse(name, " is ", sizes.seq, " tokens long, but the GPU takes at most 2^30");
  }
}

/// For a result with one number a row.
void check_row_result(Argument name, const ConstView& view, const Problem& problem,
                      const Inputs& inputs, const ConstView& out) {
  const Axes shape = lse_shape(problem);
  check_view(name, view, shape.rank(), layout_of(inputs).lse);
  check_same_device(name, view, problem.device);
  check_dtype(name, view, DType::fp32);
  check_shape(name, view, shape);
  require_aligned(name, view);
  check_writable(name, view, inputs);
  check_apart(name, view, "out", out);
}

void check_apart_from_results(Argument name, const ConstView& view, const ConstView& out,
                              const AttentionOptions& options) {
  check_apart(name, view, "out", out);
  if (options.lse) check_apart(name, view, "lse", *options.lse);
  if (options.max_scores) check_apart(name, view, "max_scores", *options.max_scores);
}

void adopt_requests(Problem& problem, const Requests& requests) {
  problem.batch = requests.batch;
  problem.seq_k = requests.capacity;
  problem.cache = requests.cache;
  problem.cu_seqlens_q = requests.cu_seqlens;
}

}  // namespace

Problem check_inputs(const Inputs& inputs) {
  const auto& [q, k, v, options, packing, paging, fp8_out] = inputs;
  const KeyLayout& keys = key_layout_of(inputs);
  const Layout& layout = layout_of(inputs);
  check_view("q", q, layout.rank, layout.q);
  check_view(keys.k_name, k, keys.rank, keys.k);
  check_view(keys.v_name, v, keys.rank, keys.v);
  const device::Fp8 fp8 = check_dtypes(inputs);
  check_sizes_agree(inputs);
  if (on_gpu(q)) {
    check_gpu_limits("q", q, device::kLargestHeadDim);
    check_gpu_limits(keys.v_name, v, device::kLargestValueDim);
  }

  const Sizes queries = sizes_of(q);
  const Sizes values = sizes_of(v);
  Problem problem{
      .dtype = inputs.out_dtype(),
      .device = q.device,
      .fp8 = fp8,
      .batch = queries.batch,
      .seq_q = queries.seq,
      .seq_k = values.seq,
      .heads = queries.heads,
      .kv_heads = values.heads,
      .dim = queries.dim,
      .dim_v = values.dim,
      .q = rows_of(q),
      .k = rows_of(k),
      .v = rows_of(v),
  };
  problem.saves = !inputs.options.saved.empty();
  if (packing != nullptr) check_packing(problem, *packing);
  if (paging != nullptr) adopt_requests(problem, check_paging(*paging, q, k, kQueryNames));
  check_functions(problem, inputs.options);
  check_options(problem, inputs);
  if (paging != nullptr) {
    require_addressable(keys.k_name, k);
    require_addressable(keys.v_name, v);
  }
  return problem;
}

void check_outputs(Problem& problem, const Inputs& inputs, const View& out) {
  const Axes shape = out_shape(problem);
  const ConstView written = out;
  check_view("out", written, shape.rank(), layout_of(inputs).out);
  if (problem.fp8 == device::Fp8::qkv) {
    check_same_device("out", written, problem.device);
    check_dtype("out", written, problem.dtype);
  } else {
    check_alike("out", written, "q", inputs.q);
  }
  check_shape("out", written, shape);
  check_writable("out", written, inputs);
  const std::optional<View>& lse = inputs.options.lse;
  if (lse) check_row_result("lse", *lse, problem, inputs, written);
  if (const std::optional<View>& max_scores = inputs.options.max_scores) {
    check_row_result("max_scores", *max_scores, problem, inputs, written);
    if (lse) check_apart("max_scores", *max_scores, "lse", *lse);
  }
  if (const std::optional<ConstView> saved = used_saved(problem, inputs.options)) {
    check_writable("saved", *saved, inputs);
    check_apart_from_results("saved", *saved, written, inputs.options);
  }
  adopt_outputs(problem, inputs.options, out);
}

void adopt_outputs(Problem& problem, const AttentionOptions& options, const View& out) {
  problem.out = rows_of(out);
  if (options.lse) problem.lse = lse_rows<float>(*options.lse);
  if (options.max_scores) problem.max_scores = lse_rows<float>(*options.max_scores);
  if (!options.saved.empty()) adopt_saved(problem, options.saved.data());
}

std::optional<ConstView> used_saved(const Problem& problem, const AttentionOptions& options) {
  if (options.saved.empty()) return std::nullopt;
  return used_memory("saved", options.saved, SavedLayout(problem).bytes(), "saved_bytes()");
}

void check_writable(Argument name, const ConstView& view, const Inputs& inputs) {
  check_apart_from_itself(name, view);
  check_apart(name, view, "q", inputs.q);
  check_apart(name, view, key_layout_of(inputs).k_name, inputs.k);
  check_apart(name, view, key_layout_of(inputs).v_name, inputs.v);
  check_apart_from_options(name, view, inputs);
  check_apart_from_functions(name, view, inputs.options);
  if (inputs.paging != nullptr) check_apart_from_paging(name, view, *inputs.paging, kQueryNames);
}

void check_workspace(Problem& problem, const Inputs& inputs, const ConstView& out,
                     std::size_t bytes) {
  const std::span<std::byte> workspace = inputs.options.workspace;
  const bool is_paged = inputs.paging != nullptr;
  if (bytes == 0 || (workspace.empty() && !is_paged)) return;
  const ConstView used =
      used_memory("workspace", workspace, bytes,
                  is_paged ? "paged_workspace_bytes()" : "attention_workspace_bytes()");
  check_writable("workspace", used, inputs);
  check_apart_from_results("workspace", used, out, inputs.options);
  if (const auto saved = used_saved(problem, inputs.options)) {
    check_apart("workspace", used, "saved", *saved);
  }
  problem.workspace = workspace.data();
  problem.workspace_bytes = bytes;
}

Axes out_shape(const Problem& problem) {
  if (problem.packed()) return {problem.seq_q, problem.heads, problem.dim_v};
  return {problem.batch, problem.seq_q, problem.heads, problem.dim_v};
}

Axes lse_shape(const Problem& problem) {
  if (problem.packed()) return {problem.heads, problem.seq_q};
  return {problem.batch, problem.heads, problem.seq_q};
}

}  // namespace tileattn
