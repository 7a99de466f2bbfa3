#include <string>
#include <string_view>

#include "core/describe.hpp"
#include "core/validate/attention.hpp"

namespace tileattn {
namespace {

constexpr std::int64_t kGpuLargestCount = std::int64_t{1} << 30;

std::string indexed(const char* name, std::size_t index) {
  return name + ('[' + std::to_string(index) + ']');
}

/// Axes are counted from the last, so that dense and packed tensors read alike.
std::int64_t size_from_end(const ConstView& view, int place) {
  return place <= view.shape.rank() ? view.shape[view.shape.rank() - place] : 1;
}

std::int64_t bytes_from_end(const ConstView& view, int place) {
  if (place > view.shape.rank() || view.empty()) return 0;
  return stride_of(view, view.shape.rank() - place) * size_of(view.dtype);
}

/// The sizes, dtype and device that the first part sets for all.
MergeProblem problem_like(const ConstView& first) {
  if (first.shape.rank() != 3 && first.shape.rank() != 4) {
    refuse("outs[0] must have the axes (batch, seq, heads, dim) or (total, heads, dim), ",
           "but its shape is ", first.shape);
  }
  check_well_formed("outs[0]", first);
  if (!is_floating_point(first.dtype)) {
    refuse_type("outs[0] has dtype ", first.dtype, ", but it must be fp16, bf16 or fp32");
  }
  MergeProblem problem{.dtype = first.dtype,
                       .device = first.device,
                       .batch = size_from_end(first, 4),
                       .seq = size_from_end(first, 3),
                       .heads = size_from_end(first, 2),
                       .dim = size_from_end(first, 1)};
  if (problem.dim == 0) {
    refuse("outs[0] has shape ", first.shape, ", but the head dim must be at least 1");
  }
  if (on_gpu(first) && (problem.rows() > kGpuLargestCount || problem.dim > kGpuLargestCount)) {
    refuse("outs[0] has shape ", first.shape,
           ", but the GPU merges at most 2^30 rows of 2^30 elements");
  }
  return problem;
}

void check_operand(Argument name, const ConstView& view, DType dtype, const Axes& shape,
                   const ConstView& first) {
  if (view.shape != shape) {
    refuse(name, " has shape ", view.shape, ", but it must be ", shape, " to go with outs[0], ",
           first.shape);
  }
  check_well_formed(name, view);
  check_dtype(name, view, dtype);
  check_same_device(name, view, first.device, "outs[0]");
  require_aligned(name, view);
}

template <class Byte, class Void>
device::MergePair<Byte> checked_pair(Argument out_name, const BasicView<Void>& out,
                                     Argument lse_name, const BasicView<Void>& lse,
                                     const ConstView& first) {
  const Axes& sizes = first.shape;
  check_operand(out_name, out, first.dtype, sizes, first);
  check_operand(lse_name, lse, DType::fp32,
                sizes.rank() == 4 ? Axes{sizes[0], sizes[2], sizes[1]} : Axes{sizes[1], sizes[0]},
                first);
  return {.out = {.data = static_cast<Byte*>(out.data),
                  .batch_stride = bytes_from_end(out, 4),
                  .query_stride = bytes_from_end(out, 3),
                  .head_stride = bytes_from_end(out, 2),
                  .column_stride = bytes_from_end(out, 1)},
          .lse = {.data = static_cast<Byte*>(lse.data),
                  .batch_stride = bytes_from_end(lse, 3),
                  .query_stride = bytes_from_end(lse, 1),
                  .head_stride = bytes_from_end(lse, 2),
                  .column_stride = 0}};
}

void check_written(Argument name, const ConstView& view, std::span<const ConstView> outs,
                   std::span<const ConstView> lses) {
  check_apart_from_itself(name, view);
  for (std::size_t i = 0; i < outs.size(); ++i) {
    check_apart(name, view, indexed("outs", i), outs[i]);
    check_apart(name, view, indexed("lses", i), lses[i]);
  }
}

/// The part of the workspace that will be used.
View checked_workspace(std::span<std::byte> workspace, const MergeProblem& problem) {
  const std::size_t bytes = problem.workspace_bytes();
  if (workspace.size() < bytes) {
    refuse("workspace has ", workspace.size(), " bytes, but merging ", problem.parts.size(),
           " parts on a GPU needs ", bytes, "; see merge_workspace_bytes()");
  }
  const View view =
      View::contiguous(workspace.data(), DType::fp32,
                       {static_cast<std::int64_t>(bytes / sizeof(float))}, problem.device);
  require_aligned("workspace", view);
  return view;
}

}  // namespace

MergeProblem check_merge_parts(std::span<const ConstView> outs, std::span<const ConstView> lses) {
  if (outs.size() != lses.size()) {
    refuse("outs has ", outs.size(), " parts, but lses has ", lses.size(), "; they must be equal");
  }
  if (outs.empty()) refuse("outs is empty, but it must have at least one part");
  MergeProblem problem = problem_like(outs[0]);
  problem.parts.reserve(outs.size());
  for (std::size_t i = 0; i < outs.size(); ++i) {
    problem.parts.push_back(checked_pair<const char>(indexed("outs", i), outs[i],
                                                     indexed("lses", i), lses[i], outs[0]));
  }
  return problem;
}

MergeProblem check_merge(std::span<const ConstView> outs, std::span<const ConstView> lses,
                         const View& out, const View& lse, std::span<std::byte> workspace) {
  MergeProblem problem = check_merge_parts(outs, lses);
  problem.result = checked_pair<char>("out", out, "lse", lse, outs[0]);
  check_written("out", out, outs, lses);
  check_written("lse", lse, outs, lses);
  check_apart("lse", lse, "out", out);
  if (problem.workspace_bytes() == 0) return problem;

  const View scratch = checked_workspace(workspace, problem);
  check_written("workspace", scratch, outs, lses);
  check_apart("workspace", scratch, "out", out);
  check_apart("workspace", scratch, "lse", lse);
  problem.workspace = static_cast<float*>(scratch.data);
  return problem;
}

}  // namespace tileattn
