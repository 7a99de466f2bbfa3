// The work tiles of the Hopper backward kernels that keep keys, and the producer that loads them.
//
// A work tile walks backwards through the queries that see its keys, in all the heads of its dK/dV
// split. The tiles come from a counter, a head's first keys first.
//
// A listed kernel walks its list as if that were all the queries. A step's Visit then
// tells which queries those are.
#pragma once

#include "device/attention/key_tile.cuh"
#include "device/attention/softmax_backward.cuh"
#include "device/attention/visible_keys.cuh"
#include "device/kernels/sm90/roles.cuh"
#include "device/kernels/sm90/tile_scheduler.cuh"
#include "device/ptx/bulk.cuh"
#include "device/tile/pipeline.cuh"

namespace tileattn::device::hopper {

template <BackwardConfig kConfig, Variant kVariant, int kKvStages>
struct QueryWalk {
  static constexpr Element kElement = kConfig.element;
  static constexpr int kQueries = kConfig.B_r;
  static constexpr int kKeys = kConfig.B_c;
  static constexpr int kDim = kConfig.d_head;
  static constexpr int kValueDim = value_width(kDim, kVariant);
  static constexpr int kStatsBytes = stats_bytes(kConfig);

  using Tile = KeyTile<kElement, kVariant>;
  using Scores = Transposed<Accumulator<16, kQueries>>;
  using QLayout = TileLayout<kElement, kQueries, kDim>;
  using DOutLayout = TileLayout<kElement, kQueries, kValueDim>;

  struct Step {
    int first_query;
    int head;  ///< counted from the split's first
  };

  struct WorkTile {
    [[nodiscard]] __forceinline__ bool exists() const { return key_block >= 0; }
    [[nodiscard]] __forceinline__ Step first_step() const { return {queries.end - kQueries, 0}; }
    [[nodiscard]] __forceinline__ bool has(Step step) const {
      return step.first_query >= queries.begin;
    }

    [[nodiscard]] __forceinline__ Corner corner_of(Step step) const {
      return {0, step.first_query, tile.first_query_row(), tile.head + step.head,
              tile.batch_entry()};
    }

    /// Under a window the tile before is a little ahead in each head's queries, so the heads go one
    /// by one. Otherwise it has more queries, and this one would catch up with it at each head.
    [[nodiscard]] __forceinline__ Step after(Step step, const BackwardProblem& problem) const {
      const bool has_next_head = step.head + 1 < problem.splits.query_heads;
      if constexpr (kVariant.windowed) {
        if (has_next_head && step.first_query == queries.begin) {
          return {queries.end - kQueries, step.head + 1};
        }
        return {step.first_query - kQueries, step.head};
      }
      return has_next_head ? Step{step.first_query, step.head + 1}
                           : Step{step.first_query - kQueries, 0};
    }

    Tile tile;
    Range queries;  ///< whole blocks of them
    int key_block = -1;
  };

  static __forceinline__ int spare_keys(const Sequence& sequence) {
    return Alignment::of_hopper_backward(kVariant, true).spare_keys<kKeys, kVariant>(sequence);
  }
  static __forceinline__ int spare_queries(const Sequence& sequence) {
    return Alignment::of_hopper_backward(kVariant, true).spare_queries<kQueries>(sequence);
  }

  /// The record of RowStats that holds a query of a head.
  static __forceinline__ u32 record_of(const Tile& tile, int head, int query,
                                       const BackwardProblem& problem) {
    const u32 row = query + spare_queries(tile.sequence(problem.forward));
    return problem.stats.first_record(tile, head) + row / RowStats::kRows;
  }

  /// The queries of a step that exist.
  static __forceinline__ Range queries_of(Step step, const Sequence& sequence) {
    return {Tile::kPacked ? max_of(step.first_query, 0) : step.first_query,
            min_of(step.first_query + kQueries, sequence.queries)};
  }

  /// A work tile's place among those that visit the queries of a step.
  struct Place {
    int earlier;
    bool is_last;
  };

  static __forceinline__ Place place_of(const WorkTile& work, Step step,
                                        const BackwardProblem& problem) {
    const Sequence& sequence = work.tile.sequence(problem.forward);
    const Range seen = sequence.seen_by_any<kVariant>(queries_of(step, sequence));
    const Range blocks = blocks_meeting<kConfig.B_c>(seen.from(-spare_keys(sequence)));
    return {work.key_block - blocks.begin, work.key_block + 1 == blocks.end};
  }

  struct Visit : Step {
    int code;
    int place;  ///< twice its `earlier`, plus `is_last`
  };

  static __forceinline__ Place place_of(const WorkTile& /*work*/, const Visit& visit,
                                        const BackwardProblem& /*problem*/) {
    return {visit.place >> 1, (visit.place & 1) != 0};
  }

  /// Unless the kernel is listed, a step's code says nothing.
  static __forceinline__ int code_of(Step /*step*/) { return BlockCode::kFull; }
  static __forceinline__ int code_of(const Visit& visit) { return visit.code; }

  /// For each step in turn: itself, or its Visit.
  template <class Parts>
  static __forceinline__ auto resolve(const WorkTile& work, Step step,
                                      const BackwardProblem& problem, Parts& shared) {
    if constexpr (kIsTold<Parts>) {
      return shared.visits.receive();
    } else {
      return look_up(work, step, problem);
    }
  }

  /// A step's Q, dO and RowStats.
  class Inputs : public Ring<kConfig.stages, QLayout::kBytes + DOutLayout::kBytes> {
   public:
    __forceinline__ Inputs(u32 stages, u32 stats, u32 barriers)
        : Inputs::Ring(stages, barriers), stats_(stats) {}

    __forceinline__ void load(const HopperBackwardArguments& arguments, Corner corner, u32 record) {
      this->wait_until_empty();
      ptx::arrive_expecting(this->full(), QLayout::kBytes + DOutLayout::kBytes + kStatsBytes);
      load_tile(q(), arguments.q, corner, this->full());
      load_tile(d_out(), arguments.d_out, corner, this->full());
      ptx::load_bulk(records(), arguments.problem.stats.at(record), kStatsBytes, this->full());
      this->advance();
    }

    __forceinline__ void acquire() const { this->wait_until_full(); }

    [[nodiscard]] __forceinline__ SharedTile<QLayout> q() const { return {this->stage()}; }
    [[nodiscard]] __forceinline__ SharedTile<DOutLayout> d_out() const { return {q().end()}; }
    [[nodiscard]] __forceinline__ auto stats() const { return StatsInShared<Scores>(records()); }

   private:
    [[nodiscard]] __forceinline__ u32 records() const {
      return stats_ + this->stage_ * kStatsBytes;
    }

    u32 stats_;
  };

  /// The start of a kernel's shared memory, and the end. Each thread has a copy, for its positions.
  template <int kSharedBytes>
  struct Shared {
    static constexpr int kStatsAt = kSharedBytes - kSmallPartsBytes - kConfig.stages * kStatsBytes;

    Mailbox<WorkTile> mailbox = work_mailbox<WorkTile>(kSharedBytes);
    Pipeline<TileLayout<kElement, kKeys, kDim>, kKvStages> k{ptx::shared_memory(),
                                                             mailbox.barriers_end()};
    Pipeline<TileLayout<kElement, kKeys, kValueDim>, kKvStages> v{k.end(), k.barriers_end()};
    Inputs inputs{v.end(), ptx::shared_memory() + kStatsAt, v.barriers_end()};
  };

  /// All that the producer warp does.
  template <class Parts>
  static __forceinline__ void produce(const HopperBackwardArguments& arguments, Parts shared) {
    produce(arguments, shared.mailbox,
            [&](const WorkTile& work) { load(work, arguments, shared); });
  }

  /// The same for a kernel that loads each work tile in its own way.
  template <class Load>
  static __forceinline__ void produce(const HopperBackwardArguments& arguments,
                                      Mailbox<WorkTile>& mailbox, Load load_work) {
    if (lane() == 0) {
      ptx::prefetch_map(arguments.q);
      ptx::prefetch_map(arguments.d_out);
      ptx::prefetch_map(arguments.v);
      ptx::prefetch_map(arguments.k);
    }
    schedule_backward<kVariant>(arguments, [&](int index, int used) {
      const TileOrder& order = arguments.order;
      const Tile tile(
          arguments.problem,
          kVariant.listed ? order.first_of_all_heads_first(index) : order.first_blocks_first(index),
          kKeys, used);
      if (tile.is_empty()) return;
      const WorkTile work = work_for(tile, arguments.problem);
      mailbox.send(work);
      if (work.has(work.first_step())) load_work(work);
    });
    if (lane() == 0) mailbox.send(WorkTile{});
  }

  /// For a consumer warpgroup that has acquired a tile of K or V, and owns its rows from `row` on.
  /// A ragged tile ends with the keys, not with the visible ones, and TMA knows nothing of masks.
  template <class Layout>
  static __forceinline__ void clear_hidden(SharedTile<Layout> rows, int row, int warpgroup,
                                           const Tile& tile, const BackwardProblem& problem) {
    constexpr bool kEndsEarly = kVariant.causal && kVariant.batching != Batching::dense;
    if constexpr (kEndsEarly || kVariant.hides_keys()) {
      const Sequence& sequence = tile.sequence(problem.forward);
      const int own = static_cast<int>(ptx::thread_index() % kWarpgroupThreads);
      const Range unseen{sequence.visible<kVariant>().end, sequence.keys};
      if (kEndsEarly && own < kWarpgroupRows && unseen.holds(tile.first_key + row + own))
          [[unlikely]] {
        clear_row(rows, row + own);
        ptx::fence_shared_for_async();
      }
      if constexpr (kVariant.hides_keys()) {
        const MaskedKeys<kElement, kVariant, kWarpgroupRows, kWarpgroupThreads> hidden(
            problem.forward, tile, tile.first_key + row, {0, sequence.queries},
            problem.splits.query_heads);
        hidden.clear(rows.from_row(row));
        ptx::fence_shared_for_async();
      }
      ptx::sync_named(1 + warpgroup, kWarpgroupThreads);
    }
  }

 private:
  /// Whether the producer sends the Visits, because they have a place in the order of dQ.
  template <class Parts>
  static constexpr bool kIsTold = kVariant.listed && requires(Parts parts) { parts.visits; };

  static __forceinline__ auto look_up(const WorkTile& work, Step step,
                                      const BackwardProblem& problem) {
    if constexpr (kVariant.listed) {
      const BlockList list = BlockList::of_keys<kKeys>(problem.forward, work.tile);
      const auto [block, code] = list[static_cast<u32>(step.first_query) / kQueries];
      const int spare = spare_queries(work.tile.sequence(problem.forward));
      return Visit{{block * kQueries - spare, step.head}, code, 0};
    } else {
      return step;
    }
  }

  static __forceinline__ WorkTile work_for(Tile tile, const BackwardProblem& problem) {
    const Sequence& sequence = tile.sequence(problem.forward);
    const int key_block = static_cast<u32>(tile.first_key) / kKeys;
    tile.first_key -= spare_keys(sequence);
    if constexpr (kVariant.listed)
      return {
          tile, {0, BlockList::of_keys<kKeys>(problem.forward, tile).size() * kQueries}, key_block};
    const int spare = spare_queries(sequence);
    const Range seeing = sequence.seeing_any<kVariant>({tile.first_key, tile.first_key + kKeys});
    const Range all =
        seeing.begin < seeing.end ? blocks_meeting<kQueries>(seeing.from(-spare)) : Range{};
    const Range blocks = problem.splits.blocks_of<kQueries>(tile.split, all);
    return {tile, Range{blocks.begin * kQueries, blocks.end * kQueries}.from(spare), key_block};
  }

  /// A long list's first contribution may come late, so unless their order is fixed, the work tiles
  /// add to a dQ as they come. A producer draws its tickets in the order of its steps. So every
  /// wait is for an older ticket, and none can go round in a circle.
  static __forceinline__ int draw_place(const WorkTile& work, Step step, u32 record,
                                        const HopperBackwardArguments& arguments) {
    const ForwardProblem& problem = arguments.problem.forward;
    const BlockLists& lists = functions_of(problem).of_keys;
    const Tile& tile = work.tile;
    const int block =
        static_cast<u32>(step.first_query + spare_queries(tile.sequence(problem))) / kQueries;
    const auto visits_before = [&](int key_block) {
      const int first = BlockList::first_tile(tile, tile.first_key_row(), kKeys);
      return ptx::load_bits<4>(
          lists.earlier_visits(lists.grid_of(tile.batch, tile.head), first + key_block, block));
    };
    auto* const stats = reinterpret_cast<RowStats*>(arguments.problem.stats.at(record));
    const u32 of_others = Tile::kPacked ? visits_before(0) : 0;
    const u32 all = visits_before(ceil_div<u32>(tile.sequence(problem).keys, kKeys)) - of_others;
    const u32 earlier = arguments.is_ordered ? visits_before(work.key_block) - of_others
                                             : ptx::increment(&stats->tickets);
    return static_cast<int>(2 * earlier + u32{earlier + 1 == all});
  }

  template <class Parts>
  static __forceinline__ void load(const WorkTile& work, const HopperBackwardArguments& arguments,
                                   Parts& shared) {
    const Tile& tile = work.tile;
    const auto load_step = [&](Step step) {
      auto own = look_up(work, step, arguments.problem);
      const u32 record = record_of(tile, tile.head + own.head, own.first_query, arguments.problem);
      shared.inputs.load(arguments, work.corner_of(own), record);
      if constexpr (kIsTold<Parts>) {
        own.place = draw_place(work, own, record, arguments);
        shared.visits.send(own);
      }
    };

    // In the order in which the work tile before releases their stages.
    const Corner keys = corner_of_keys(arguments.problem.forward, tile, tile.first_key);
    Step step = work.first_step();
    load_step(step);
    shared.v.load(arguments.v, keys, Fetch::once);
    shared.k.load(arguments.k, keys, Fetch::once);
#pragma unroll 1
    while (work.has(step = work.after(step, arguments.problem))) {
      load_step(step);
    }
  }
};

}  // namespace tileattn::device::hopper
