#include "core/validate.hpp"

#include <algorithm>
#include <cstdint>

#include "core/describe.hpp"
#include "core/overlap.hpp"
#include "core/text.hpp"
#include "core/validate_options.hpp"
#include "core/view_rows.hpp"
#include "device/shared/head_dims.hpp"

namespace tileattn {
namespace {

using device::kLargestHeadDim;

constexpr std::int64_t kGpuLongestSequence = std::int64_t{1} << 30;

/// The rank of q, and the axes of each tensor as messages spell them.
struct Layout {
  int rank;
  std::string_view q, k, v, out, lse;
};

constexpr Layout kDense{.rank = 4,
                        .q = "(batch, seq_q, heads, dim)",
                        .k = "(batch, seq_k, kv_heads, dim)",
                        .v = "(batch, seq_k, kv_heads, dim_v)",
                        .out = "(batch, seq_q, heads, dim_v)",
                        .lse = "(batch, heads, seq_q)"};
constexpr Layout kPacked{.rank = 3,
                         .q = "(total_q, heads, dim)",
                         .k = "(total_k, kv_heads, dim)",
                         .v = "(total_k, kv_heads, dim_v)",
                         .out = "(total_q, heads, dim_v)",
                         .lse = "(heads, total_q)"};

const Layout& layout_of(const Inputs& inputs) {
  return inputs.packing != nullptr ? kPacked : kDense;
}

/// The sizes of q, k or v. A packed tensor is one sample.
struct Sizes {
  std::int64_t batch, seq, heads, dim;
};

Sizes sizes_of(const ConstView& view) {
  const Axes& shape = view.shape;
  if (shape.rank() == kPacked.rank) return {1, shape[0], shape[1], shape[2]};
  return {shape[0], shape[1], shape[2], shape[3]};
}

void check_like_q(std::string_view name, const ConstView& view, const ConstView& q) {
  check_same_device(name, view, q.device);
  if (view.dtype != q.dtype) {
    refuse_type(name, " has dtype ", view.dtype, ", but q has ", q.dtype, "; they must be equal");
  }
}

void check_shapes(const Inputs& inputs) {
  const Layout& layout = layout_of(inputs);
  const Sizes q = sizes_of(inputs.q);
  const Sizes k = sizes_of(inputs.k);
  const Sizes v = sizes_of(inputs.v);
  if (k.batch != q.batch || k.dim != q.dim) {
    refuse("k has shape ", inputs.k.shape, ", but its ",
           inputs.packing != nullptr ? "dim must equal that" : "batch and dim must equal those",
           " of q, ", inputs.q.shape, "; the axes are ", layout.k);
  }
  if (v.batch != k.batch || v.seq != k.seq || v.heads != k.heads) {
    refuse("v has shape ", inputs.v.shape, ", but all axes but its last must equal those of k, ",
           inputs.k.shape);
  }
  if (k.heads == 0 ? q.heads != 0 : q.heads % k.heads != 0) {
    refuse("q has ", q.heads, " heads, which is not a multiple of the ", k.heads,
           " heads of k and v; the axes are ", layout.q);
  }
  if (q.dim == 0) refuse("q has shape ", inputs.q.shape, ", but the head dim must be at least 1");
  if (v.dim == 0) refuse("v has shape ", inputs.v.shape, ", but the head dim must be at least 1");
}

void check_gpu_limits(std::string_view name, const ConstView& view) {
  if (view.dtype == DType::fp32) {
    refuse_type(name, " has dtype fp32, but the GPU takes fp16 and bf16; convert the inputs");
  }
  const Sizes sizes = sizes_of(view);
  if (sizes.dim > kLargestHeadDim) {
    refuse(name, " has head dim ", sizes.dim, ", but the GPU takes at most ", kLargestHeadDim);
  }
  if (sizes.seq > kGpuLongestSequence) {
    refuse(name, " is ", sizes.seq, " tokens long, but the GPU takes at most 2^30");
  }
}

void check_lse(const View& lse, const Problem& problem, const Inputs& inputs) {
  const Axes shape = lse_shape(problem);
  check_view("lse", lse, shape.rank(), layout_of(inputs).lse);
  check_same_device("lse", lse, problem.device);
  if (lse.dtype != DType::fp32) refuse_type("lse has dtype ", lse.dtype, ", but it must be fp32");
  if (lse.shape != shape) refuse("lse has shape ", lse.shape, ", but it must be ", shape);
  require_aligned("lse", lse);
  check_writable("lse", lse, inputs);
}

void check_workspace(const Inputs& inputs, const ConstView& out) {
  const std::span<std::byte> workspace = inputs.options.workspace;
  if (workspace.size() < kForwardWorkspaceBytes) {
    refuse("workspace has ", workspace.size(), " bytes, but it must have ", kForwardWorkspaceBytes,
           " or more, or none");
  }
  require_aligned_workspace(workspace.data());
  const auto bytes =
      ConstView::contiguous(workspace.data(), DType::boolean, {kForwardWorkspaceBytes});
  check_writable("workspace", bytes, inputs);
  check_apart("workspace", bytes, "out", out);
  if (inputs.options.lse) check_apart("workspace", bytes, "lse", *inputs.options.lse);
}

}  // namespace

Problem check_inputs(const Inputs& inputs) {
  const auto& [q, k, v, options, packing] = inputs;
  const Layout& layout = layout_of(inputs);
  check_view("q", q, layout.rank, layout.q);
  check_view("k", k, layout.rank, layout.k);
  check_view("v", v, layout.rank, layout.v);
  if (q.dtype != DType::fp16 && q.dtype != DType::bf16 && q.dtype != DType::fp32) {
    refuse_type("q has dtype ", q.dtype, ", but it must be fp16, bf16 or, on the CPU, fp32");
  }
  check_like_q("k", k, q);
  check_like_q("v", v, q);
  check_shapes(inputs);
  if (on_gpu(q)) {
    check_gpu_limits("q", q);
    check_gpu_limits("v", v);
  }

  const Sizes queries = sizes_of(q);
  const Sizes values = sizes_of(v);
  Problem problem{
      .dtype = q.dtype,
      .device = q.device,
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
  if (packing != nullptr) check_packing(problem, *packing);
  check_options(problem, options);
  return problem;
}

void check_outputs(Problem& problem, const Inputs& inputs, const View& out) {
  const Axes shape = out_shape(problem);
  const ConstView written = out;
  check_view("out", written, shape.rank(), layout_of(inputs).out);
  check_like_q("out", written, inputs.q);
  if (out.shape != shape) refuse("out has shape ", out.shape, ", but it must be ", shape);
  check_writable("out", written, inputs);
  if (const std::optional<View>& lse = inputs.options.lse) {
    check_lse(*lse, problem, inputs);
    check_apart("lse", *lse, "out", written);
  }
  if (!inputs.options.workspace.empty()) check_workspace(inputs, written);
  adopt_outputs(problem, inputs.options, out);
}

void adopt_outputs(Problem& problem, const AttentionOptions& options, const View& out) {
  problem.out = rows_of(out);
  if (options.lse) problem.lse = lse_rows<float>(*options.lse);
  if (!options.workspace.empty()) problem.workspace = options.workspace.data();
}

void check_writable(std::string_view name, const ConstView& view, const Inputs& inputs) {
  if (overlaps_itself(view)) {
    refuse(name, " has shape ", view.shape, " and strides ", view.strides,
           ", so its elements overlap each other");
  }
  check_apart(name, view, "q", inputs.q);
  check_apart(name, view, "k", inputs.k);
  check_apart(name, view, "v", inputs.v);
  const AttentionOptions& options = inputs.options;
  if (options.alibi_slopes) check_apart(name, view, "alibi_slopes", *options.alibi_slopes);
  if (options.sinks) check_apart(name, view, "sinks", *options.sinks);
  if (options.bias) check_apart(name, view, "bias", *options.bias);
  if (options.mask) check_apart(name, view, "mask", *options.mask);
  if (const auto* offsets = std::get_if<ConstView>(&options.q_offset)) {
    check_apart(name, view, "q_offset", *offsets);
  }
  if (options.key_range) check_apart(name, view, "key_range", *options.key_range);
  if (options.dropout && options.dropout->probability != 0) {
    check_apart(name, view, "dropout's seed", options.dropout->seed);
  }
  if (inputs.packing != nullptr) {
    check_apart(name, view, "cu_seqlens_q", inputs.packing->cu_seqlens_q);
    check_apart(name, view, "cu_seqlens_k", inputs.packing->cu_seqlens_k);
  }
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
