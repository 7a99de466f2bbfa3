// Finds how a mask function meets each block of scores, for a kernel that keeps tiles of queries,
// or of keys. It also makes the bitmaps of partial blocks, in the layout of that kernel's scores.
//
// Roles     A warp has every so-manyth block of a tile, and each lane bounds the function on one of
//           them by intervals. The warps of a thread block have tiles that lie far apart, so that
//           bands and stripes are spread evenly. They evaluate the undecided blocks together, each
//           on the rows that it would have in that kernel.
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
  static constexpr int kCtasPerSm = max_of(Arguments::kWarpsPerSm / kConfig.warps, 1);

  static __forceinline__ void run(const Arguments& arguments) {
    ptx::let_later_kernels_start();
    ptx::wait_for_earlier_kernels();
    const auto block_of = [&](int of_warp, int of_lane) {
      const auto [row, part] = arguments.parts.divide(of_warp * arguments.thread_blocks +
                                                      ptx::afresh(ptx::block_index()));
      return ClassifyBlocks(arguments, row, part + of_lane * arguments.parts.value());
    };
    const ClassifyBlocks own = block_of(warp(), lane());
    const bool is_undecided = own.exists() && !own.decide();
    const auto lanes = static_cast<u32>(ptx::sum_of_lanes(int{is_undecided} << lane()));
    if (lane() == 0)
      ptx::store_shared(ptx::shared_memory() + ptx::thread_index() / 32 * sizeof(u32), lanes);
    ptx::sync_block();
#pragma unroll 1
    for (int of_warp = 0; of_warp < kConfig.warps; ++of_warp) {
      u32 undecided;
      ptx::load_shared(ptx::shared_memory() + of_warp * sizeof(u32), undecided);
#pragma unroll 1
      for (int of_lane = 0; undecided != 0; undecided /= 2, ++of_lane) {
        if (undecided % 2 != 0) block_of(of_warp, of_lane).evaluate();
      }
    }
  }

 private:
  static constexpr int kQueries = kConfig.B_r;
  static constexpr int kKeys = kConfig.B_c;
  static constexpr int kWarpRows = (kKeepsKeys ? kKeys : kQueries) / kConfig.warps;
  static constexpr int kMostEntries = 1024;  // of a load, if a quick look decides nothing

  using Mask = MaskModOf<kVariant>;
  using Scores = typename OneOf<kKeepsKeys, Transposed<Accumulator<kWarpRows, kQueries>>,
                                Accumulator<kWarpRows, kKeys>>::Type;

  using Kept = KeptScores<Scores>;

  __forceinline__ ClassifyBlocks(const Arguments& arguments, int row, int block)
      : arguments_(arguments), problem_(arguments.problem), row_(row), block_(block) {
    const auto [grid, tile] = arguments.tiles.divide(row);
    const auto [batch, head] = arguments.heads.divide(grid);
    head_.batch = batch;
    head_.head = head;
    first_query_ = (kKeepsKeys ? block : tile) * kQueries;
    first_key_ = (kKeepsKeys ? tile : block) * kKeys;
  }

  [[nodiscard]] __forceinline__ bool exists() const {
    return row_ < arguments_.codes.rows && block_ < arguments_.codes.blocks;
  }

  /// A score that does not exist repeats the nearest one that does, and so changes no verdict.
  [[nodiscard]] __forceinline__ Indices indices_of(int query, int key) const {
    return Indices::of(problem_, head_, min_of(query, problem_.whole.queries - 1),
                       min_of(key, problem_.whole.keys - 1));
  }

  [[nodiscard]] __forceinline__ IndexRanges ranges_of(Range queries, Range keys) const {
    return {indices_of(queries.begin, keys.begin), indices_of(queries.end - 1, keys.end - 1)};
  }

  /// That includes the keys that do not exist, which only a BlockMask takes no note of.
  [[nodiscard]] __forceinline__ ops::Verdict by_position(Range queries, Range keys) const {
    if (arguments_.keep != nullptr) return {true, true};
    const Sequence& whole = problem_.whole;
    queries = {min_of(queries.begin, whole.queries - 1), min_of(queries.end, whole.queries)};
    return {whole.seen_by_all<kVariant>(queries).covers(keys),
            whole.seen_by_any<kVariant>(queries).meets(keys)};
  }

  /// For one thread.
  [[nodiscard]] __forceinline__ bool decide() const {
    const Range queries{first_query_, first_query_ + kQueries};
    const Range keys{first_key_, first_key_ + kKeys};
    const ops::Verdict seen = by_position(queries, keys);
    ops::Verdict verdict{false, seen.high};
#pragma unroll 1
    for (int most = kFewEntries; !verdict.is_point() && most <= kMostEntries;
         most *= kMostEntries / kFewEntries) {
      verdict = ops::bit_and(
          seen, Mask::bounds(functions_of(problem_).words, ranges_of(queries, keys), most));
    }
    if (verdict.is_point()) write(verdict.low ? BlockCode::kFull : BlockCode::kHidden);
    return verdict.is_point();
  }

  /// For all threads.
  __forceinline__ void evaluate() const {
    const int own_warp = static_cast<int>(warp());
    const int query = first_query_ + (kKeepsKeys ? 0 : own_warp * kWarpRows);
    const int key = first_key_ + (kKeepsKeys ? own_warp * kWarpRows : 0);
    const Range queries{query, query + Scores::kRows};
    const Range keys{key, key + Scores::kColumns};
    const auto of_term = [&](auto keeps, auto bounds) {
      return Kept::template of<Mask::kIsShort>(
          bounds(ranges_of(queries, keys), 1),
          [&](int row, int column) { return keeps(indices_of(query + row, key + column)); });
    };
    const Kept seen = Kept::template of<true>(by_position(queries, keys), [&](int row, int column) {
      const int existing = min_of(query + row, problem_.whole.queries - 1);
      return problem_.whole.template seen_by<kVariant>(existing).holds(key + column);
    });
    const Kept kept = seen & Mask::by_terms(functions_of(problem_).words, of_term);
    int code = BlockCode::kHidden;
    if (ptx::any_thread(kept.has(true)))
      code = ptx::any_thread(kept.has(false)) ? take_slot() : BlockCode::kFull;
    if (code >= 0)
      kept.store(Kept::template part_of<kConfig.warps>(arguments_.bitmaps, code, own_warp));
    if (ptx::thread_index() == 0) write(code);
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

  __forceinline__ void write(int code) const {
    const i64 index = arguments_.codes.index(row_, block_);
    if (arguments_.keep == nullptr)
      return store_word(arguments_.codes.data + index * sizeof(int), code);
    ptx::store_global(arguments_.keep + index, code != BlockCode::kHidden);
    ptx::store_global(arguments_.full + index, code == BlockCode::kFull);
  }

  const Arguments& arguments_;
  const ForwardProblem& problem_;
  int row_;
  int block_;
  int first_query_;
  int first_key_;
  SequenceHead<kConfig.element, kVariant> head_;
};

}  // namespace tileattn::device
