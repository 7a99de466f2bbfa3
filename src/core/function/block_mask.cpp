// A BlockMask is a mask function that looks up its block first.
#include "core/describe.hpp"
#include "core/function/program.hpp"
#include "core/views.hpp"

namespace tileattn {
namespace {

/// An axis of size 1 gets a number as its index, so that all heads or sequences share their lists.
Expression entry_of_block(Argument name, const ConstView& blocks, BlockSize size) {
  constexpr std::int64_t kLargestBlock = 1 << 30;
  check_view(name, blocks, 4, "(batch or 1, heads or 1, query blocks, key blocks)");
  check_dtype(name, blocks, DType::boolean);
  if (std::min(size.queries, size.keys) < 1 || std::max(size.queries, size.keys) > kLargestBlock) {
    refuse("block_size"_arg, " is (", size.queries, ", ", size.keys,
           "), but both must be from 1 to 2^30");
  }
  const auto index = [&](int axis, Op op) {
    return blocks.shape[axis] == 1 ? Expression(0) : Expression::apply(op);
  };
  return Captured(blocks)(index(0, Op::batch), index(1, Op::head),
                          floor_divide(Expression::apply(Op::query), size.queries),
                          floor_divide(Expression::apply(Op::key), size.keys));
}

Expression masked_blocks(const ConstView& keep, const ConstView& full, BlockSize size,
                         const Function& mask_mod) {
  Expression is_kept = entry_of_block("keep", keep, size);
  check_shape("full", full, keep.shape);
  if (!mask_mod) return is_kept;
  return is_kept & (entry_of_block("full", full, size) | mask_mod.body()->result);
}

}  // namespace

BlockMask::BlockMask(const ConstView& keep, BlockSize size) : BlockMask(keep, keep, size, {}) {}

BlockMask::BlockMask(const ConstView& keep, const ConstView& full, BlockSize size,
                     const Function& mask_mod)
    : keep_(keep), size_(size), function_(masked_blocks(keep, full, size, mask_mod)) {}

}  // namespace tileattn
