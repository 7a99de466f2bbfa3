// Finds how a mask function meets each block of scores, for a kernel that keeps tiles of queries,
// or of keys. It also makes the bitmaps of partial blocks, in the layout of that kernel's scores.
//
// Roles     A thread block has a tile, and every so-manyth of its blocks, so that a band is spread
//           over several. Each thread bounds the function on one of them by intervals. All warps
//           then evaluate the undecided ones, each on the rows that it would have in that kernel.
// Shared    [ a word of undecided blocks for each warp ][ a slot ]
// Barriers  One after the intervals. Two votes for each undecided block, and one for its slot.
#pragma once

#include "device/attention/kept_scores.cuh"
#include "device/shared/backward_arguments.hpp"

namespace tileattn::device {

template <BackwardConfig kConfig, Variant kVariant, bool kKeepsKeys>
class ClassifyBlocks {
 public:
  using Arguments = ClassifyArguments;
  static constexpr int kThreads = 32 * kConfig.warps;
  static constexpr int kCtasPerSm = 1;

  static __forceinline__ void run(const Arguments& arguments) {
    const auto [row, part] = arguments.parts.divide(ptx::block_index());
    ptx::let_later_kernels_start();
    ptx::wait_for_earlier_kernels();
    const ClassifyBlocks tile(arguments, ptx::afresh(row));
    const auto block_of = [&, first = part](int thread) {
      return first + thread * arguments.parts.value();
    };

    const int own = block_of(ptx::thread_index());
    const bool is_undecided = own < arguments.codes.blocks && !tile.decide(own);
    ptx::store_shared(ptx::shared_memory() + warp() * sizeof(u32),
                      static_cast<u32>(ptx::sum_of_lanes(int{is_undecided} << lane())));
    ptx::sync_block();
#pragma unroll 1
    for (int first = 0; first < kThreads; first += 32) {
      u32 undecided;
      ptx::load_shared(ptx::shared_memory() + first / 32 * sizeof(u32), undecided);
#pragma unroll 1
      for (int thread = first; undecided != 0; undecided /= 2, ++thread) {
        if (undecided % 2 != 0) tile.evaluate(block_of(thread));
      }
    }
  }

 private:
  static constexpr int kQueries = kConfig.B_r;
  static constexpr int kKeys = kConfig.B_c;
  static constexpr int kWarpRows = (kKeepsKeys ? kKeys : kQueries) / kConfig.warps;
  static constexpr int kMostUnrolledOperations = 96;
  static constexpr int kMostEntries = 1024;  // of a load, if a quick look decides nothing

  using Mask = MaskModOf<kVariant>;
  using Scores = typename OneOf<kKeepsKeys, Transposed<Accumulator<kWarpRows, kQueries>>,
                                Accumulator<kWarpRows, kKeys>>::Type;

  __forceinline__ ClassifyBlocks(const Arguments& arguments, int row)
      : arguments_(arguments), problem_(arguments.problem), row_(row) {
    const auto [grid, tile] = arguments.tiles.divide(row);
    const auto [batch, head] = arguments.heads.divide(grid);
    head_.batch = batch;
    head_.head = head;
    tile_ = tile;
  }

  [[nodiscard]] __forceinline__ int first_query(int block) const {
    return (kKeepsKeys ? block : tile_) * kQueries;
  }
  [[nodiscard]] __forceinline__ int first_key(int block) const {
    return (kKeepsKeys ? tile_ : block) * kKeys;
  }

  /// A kernel must mask the keys that do not exist, but a BlockMask takes no note of them.
  [[nodiscard]] __forceinline__ int counted(int key) const {
    return arguments_.keep != nullptr ? min_of(key, problem_.whole.keys - 1) : key;
  }

  /// For one thread.
  [[nodiscard]] __forceinline__ bool decide(int block) const {
    const Sequence& whole = problem_.whole;
    const Range queries{first_query(block), min_of(first_query(block) + kQueries, whole.queries)};
    const Range keys{first_key(block), counted(first_key(block) + kKeys - 1) + 1};
    const ops::Verdict by_position{whole.seen_by_all<kVariant>(queries).covers(keys),
                                   whole.seen_by_any<kVariant>(queries).meets(keys)};
    const IndexRanges ranges(
        Indices::of(problem_, head_, queries.begin, keys.begin),
        Indices::of(problem_, head_, queries.end - 1, min_of(keys.end, whole.keys) - 1));
    ops::Verdict verdict{false, by_position.high};
#pragma unroll 1
    for (int most = kFewEntries; !verdict.is_point() && most <= kMostEntries;
         most *= kMostEntries / kFewEntries) {
      verdict = ops::bit_and(by_position, Mask::bounds(functions_of(problem_).words, ranges, most));
    }
    if (verdict.is_point()) write(block, verdict.low ? BlockCode::kFull : BlockCode::kHidden);
    return verdict.is_point();
  }

  /// For all threads.
  __forceinline__ void evaluate(int block) const {
    const int own_warp = static_cast<int>(warp());
    const int query = first_query(block) + (kKeepsKeys ? 0 : own_warp * kWarpRows);
    const int key = first_key(block) + (kKeepsKeys ? own_warp * kWarpRows : 0);
    KeptScores<Scores> kept;
    kept.template evaluate<Mask::kOperations <= kMostUnrolledOperations>([&](int row, int column) {
      return is_visible(problem_, head_, query + row, counted(key + column));
    });
    int code = BlockCode::kHidden;
    if (ptx::any_thread(kept.has(true)))
      code = ptx::any_thread(kept.has(false)) ? take_slot() : BlockCode::kFull;
    if (code >= 0)
      kept.store(kept.template part_of<kConfig.warps>(arguments_.bitmaps, code, own_warp));
    if (ptx::thread_index() == 0) write(block, code);
  }

  /// For all threads.
  [[nodiscard]] __forceinline__ int take_slot() const {
    if (arguments_.slots == 0) return BlockCode::kEvaluate;
    const u32 shared = ptx::shared_memory() + kConfig.warps * sizeof(u32);
    if (ptx::thread_index() == 0) ptx::store_shared(shared, ptx::increment(arguments_.slots_taken));
    ptx::sync_block();
    u32 slot;
    ptx::load_shared(shared, slot);
    return slot < static_cast<u32>(arguments_.slots) ? static_cast<int>(slot)
                                                     : BlockCode::kEvaluate;
  }

  __forceinline__ void write(int block, int code) const {
    const i64 index = arguments_.codes.index(row_, block);
    if (arguments_.keep == nullptr)
      return store_word(arguments_.codes.data + index * sizeof(int), code);
    ptx::store_global(arguments_.keep + index, code != BlockCode::kHidden);
    ptx::store_global(arguments_.full + index, code == BlockCode::kFull);
  }

  const Arguments& arguments_;
  const ForwardProblem& problem_;
  int row_;
  int tile_;
  SequenceHead<kConfig.element, kVariant> head_;
};

}  // namespace tileattn::device
