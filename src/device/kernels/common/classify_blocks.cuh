// Finds how a mask function meets each block of scores, for a kernel that keeps tiles of queries,
// or of keys. It also makes the bitmaps of partial blocks, in the layout of that kernel's scores.
//
// Roles     A warp has every so-manyth block of a tile, and each lane bounds the function on one of
//           them by intervals. The warps of a thread block have tiles that lie far apart and
//           staggered blocks, so that bands and stripes are spread evenly. They evaluate the
//           undecided blocks together, each on the rows that it would have in that kernel. The
//           first thread blocks also make the bitmaps of the patterns.
// Shared    [ a word of undecided blocks for each warp ][ a slot ]
// Barriers  One after the intervals. Two votes for each undecided block, and one for its slot.
#pragma once

#include "device/attention/kept_scores.cuh"

namespace tileattn::device {

template <BackwardConfig kConfig, Variant kVariant, bool kKeepsKeys>
class ClassifyBlocks : public SequenceHead<kConfig.element, kVariant> {
 public:
  using Arguments = ClassifyArguments;
  static constexpr int kThreads = 32 * kConfig.warps;
  static constexpr int kCtasPerSm = max_of(Arguments::kWarpsPerSm / kConfig.warps, 1);

  static __forceinline__ void run(const Arguments& arguments) {
    ptx::let_later_kernels_start();
    ptx::wait_for_earlier_kernels();
    if (arguments.slots > 0) store_patterns(arguments);
    const int used = used_sequences<kVariant>(arguments.problem);
    const auto block_of = [&](int of_warp, int of_lane) {
      const auto [row, part] = arguments.parts.divide(of_warp * arguments.thread_blocks +
                                                      ptx::afresh(ptx::block_index()));
      const int shift = arguments.stagger * arguments.rows_apart.divide(row).quotient;
      const int first = arguments.parts.divide(part + shift).remainder;
      return ClassifyBlocks(arguments, used, row, first + of_lane * arguments.parts.value());
    };
    const ClassifyBlocks block = block_of(warp(), lane());
    const bool is_undecided = block.exists() && !block.decide();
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
  static constexpr int kTileRows = kKeepsKeys ? kKeys : kQueries;
  static constexpr int kWarpRows = kTileRows / kConfig.warps;
  static constexpr int kMostEntries = 1024;  // of a load, if a quick look decides nothing

  using Mask = MaskModOf<kVariant>;
  using Scores = typename OneOf<kKeepsKeys, Transposed<Accumulator<kWarpRows, kQueries>>,
                                Accumulator<kWarpRows, kKeys>>::Type;

  static constexpr int kAtOnce = Mask::kIsShort ? 32 : 1;
  using Kept = KeptScores<Scores>;

  /// A block's parts of 64 × 64. If each is wholly kept or hidden, their bits are its pattern.
  struct Parts {
    static constexpr int kSide = 64;
    static constexpr int kDown = kQueries % kSide == 0 ? kQueries / kSide : 1;
    static constexpr int kAcross = kKeys % kSide == 0 ? kKeys / kSide : 1;
    static constexpr int kRows = kQueries / kDown;
    static constexpr int kColumns = kKeys / kAcross;
    static constexpr int kPatterns = 1 << kDown * kAcross;
    static constexpr bool kHelp = kPatterns > 2 && kPatterns <= BlockCode::kPatterns;
  };

  /// Of the warp's first score, in a block.
  static __forceinline__ int warp_row() { return kKeepsKeys ? 0 : warp() * kWarpRows; }
  static __forceinline__ int warp_column() { return kKeepsKeys ? warp() * kWarpRows : 0; }

  static __forceinline__ void store_patterns(const Arguments& arguments) {
#pragma unroll 1
    for (int pattern = ptx::block_index(); Parts::kHelp && pattern < Parts::kPatterns;
         pattern += arguments.thread_blocks) {
      Kept kept;
      kept.template evaluate<8>([&](u32 row, u32 column) {
        const u32 part = (warp_row() + row) / Parts::kRows * Parts::kAcross +
                         (warp_column() + column) / Parts::kColumns;
        return (pattern >> part & 1) != 0;
      });
      kept.store(Kept::template part_of<kConfig.warps>(arguments.bitmaps, pattern, warp()));
    }
  }

  /// `used` is that of used_sequences().
  __forceinline__ ClassifyBlocks(const Arguments& arguments, int used, int row, int block)
      : arguments_(arguments), problem_(arguments.problem), row_(row), block_(block) {
    if (!exists()) return;
    const auto [grid, tile] = arguments.tiles.divide(row);
    const auto [batch, head] = arguments.heads.divide(grid);
    this->batch = batch;
    this->head = head;
    int first_row = tile * kTileRows;
    if constexpr (ClassifyBlocks::kPacked) {
      const Raggedness& ragged = problem_.ragged;
      Range rows{0, kKeepsKeys ? problem_.whole.keys : problem_.whole.queries};
      first_row = this->find_slot(problem_, kKeepsKeys ? ragged.key_starts : ragged.query_starts,
                                  used, rows, tile, kTileRows);
    }
    first_query_ = kKeepsKeys ? block * kQueries : first_row;
    first_key_ = kKeepsKeys ? first_row : block * kKeys;
    if constexpr (kVariant.batching != Batching::dense) {
      if (!this->is_in_batch(problem_)) return;
      this->place(problem_, this->read_query_rows(problem_, used),
                  this->read_key_rows(problem_, used));
    }
    first_query_ -= arguments.alignment.spare_queries<kQueries>(own());
    first_key_ -= arguments.alignment.spare_keys<kKeys, kVariant>(own());
  }

  [[nodiscard]] __forceinline__ const Sequence& own() const { return this->sequence(problem_); }

  [[nodiscard]] __forceinline__ int nearest_query(int query) const {
    return clamp(query, 0, own().queries - 1);
  }

  [[nodiscard]] __forceinline__ bool exists() const {
    return row_ < arguments_.codes.rows && block_ < arguments_.codes.blocks;
  }

  /// A score that does not exist repeats the nearest one that does, and so changes no verdict.
  [[nodiscard]] __forceinline__ Indices indices_of(int query, int key) const {
    return Indices::of(problem_, *this, nearest_query(query), clamp(key, 0, own().keys - 1));
  }

  [[nodiscard]] __forceinline__ IndexRanges ranges_of(Range queries, Range keys) const {
    return {indices_of(queries.begin, keys.begin), indices_of(queries.end - 1, keys.end - 1)};
  }

  /// That includes the keys that do not exist, which only a BlockMask takes no note of.
  [[nodiscard]] __forceinline__ ops::Verdict by_position(Range queries, Range keys) const {
    if (arguments_.keep != nullptr) return {true, true};
    queries = {nearest_query(queries.begin), nearest_query(queries.end - 1) + 1};
    const Range by_any = own().template seen_by_any<kVariant>(queries);
    return {own().template seen_by_all<kVariant>(queries).covers(keys),
            by_any.begin < by_any.end && by_any.meets(keys)};
  }

  /// For one thread.
  [[nodiscard]] __forceinline__ bool decide() const {
    const Range queries{first_query_, first_query_ + kQueries};
    const Range keys{first_key_, first_key_ + kKeys};
    const ops::Verdict seen = by_position(queries, keys);
    ops::Verdict verdict{false,
                         seen.high && queries.meets({0, own().queries}) && own().queries > 0};
#pragma unroll 1
    for (int most = kFewEntries; !verdict.is_point() && most <= kMostEntries;
         most *= kMostEntries / kFewEntries) {
      verdict = ops::bit_and(
          seen, Mask::bounds(functions_of(problem_).words, ranges_of(queries, keys), most));
    }
    if (verdict.is_point()) write(verdict.low ? BlockCode::kFull : BlockCode::kHidden);
    return verdict.is_point() || (Parts::kHelp && decide_by_parts());
  }

  /// So a BlockMask that is finer than the kernel's blocks needs no bitmaps of its own.
  [[nodiscard]] __forceinline__ bool decide_by_parts() const {
    int pattern = 0;
#pragma unroll 1
    for (int part = 0; part < Parts::kDown * Parts::kAcross; ++part) {
      const int query = first_query_ + part / Parts::kAcross * Parts::kRows;
      const int key = first_key_ + part % Parts::kAcross * Parts::kColumns;
      const Range queries{query, query + Parts::kRows};
      const Range keys{key, key + Parts::kColumns};
      const ops::Verdict verdict =
          ops::bit_and(by_position(queries, keys),
                       Mask::bounds(functions_of(problem_).words, ranges_of(queries, keys), 1));
      if (!verdict.is_point()) return false;
      pattern |= int{verdict.low} << part;
    }
    const int partial = arguments_.slots > 0 ? pattern : BlockCode::kEvaluate;
    write(pattern == 0                      ? BlockCode::kHidden
          : pattern == Parts::kPatterns - 1 ? BlockCode::kFull
                                            : partial);
    return true;
  }

  /// For all threads.
  __forceinline__ void evaluate() const {
    const int query = first_query_ + warp_row();
    const int key = first_key_ + warp_column();
    const Range queries{query, query + Scores::kRows};
    const Range keys{key, key + Scores::kColumns};
    const auto of_term = [&](auto keeps, auto bounds) {
      return Kept::template of<kAtOnce>(
          bounds(ranges_of(queries, keys), 1),
          [&](int row, int column) { return keeps(indices_of(query + row, key + column)); });
    };
    const Kept seen = Kept::template of<8>(by_position(queries, keys), [&](int row, int column) {
      return own().template seen_by<kVariant>(nearest_query(query + row)).holds(key + column);
    });
    const Kept kept = seen & Mask::by_terms(functions_of(problem_).words, of_term);
    int code = BlockCode::kHidden;
    if (ptx::any_thread(kept.has(true)))
      code = ptx::any_thread(kept.has(false)) ? take_slot() : BlockCode::kFull;
    if (code >= 0)
      kept.store(Kept::template part_of<kConfig.warps>(arguments_.bitmaps, code, warp()));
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
    return slot < static_cast<u32>(arguments_.slots) ? BlockCode::kPatterns + static_cast<int>(slot)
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
};

}  // namespace tileattn::device
