// The tile scheduler of the folded Hopper forward. It balances KV splits from the lengths alone.
//
// Each thread block first adds up the batch's work, and from that chooses the length of a split.
// The work tiles are then numbered sequence by sequence. Within a sequence they go split by split,
// so that tiles which read the same keys run together, and then from the last queries to the first.
#pragma once

#include "device/attention/mixed_load.cuh"
#include "device/attention/query_tile.cuh"
#include "device/shared/invariance.hpp"
#include "device/tile/ring.cuh"

namespace tileattn::device::hopper {

/// For a whole warp. It calls producer.start() on the first lane.
template <class Traits, Variant kVariant, class Producer>
class FoldedScheduler {
  using Tile = typename Traits::Tile;

 public:
  __forceinline__ FoldedScheduler(const HopperForwardArguments& arguments, int used)
      : arguments_(arguments),
        problem_(arguments.problem),
        folding_(arguments.folding),
        used_(used),
        split_blocks_(folding_.slots.capacity > 0 ? choose_split_blocks() : kUnsplit) {}

  /// Beside the decode kernel even the first work tile comes from the counter, because a block may
  /// get its SM only when decoding is over.
  __forceinline__ void run(Producer& producer) {
    const u32 worker = ptx::block_index();
    const u32 assigned = Traits::joins_decode(problem_) ? 0 : arguments_.workers;
    const auto draw = [&] {
      return assigned + ptx::broadcast(lane() == 0 ? ptx::increment(arguments_.tiles_taken) : 0);
    };
    u32 index = assigned == 0 ? draw() : worker;
    for (; reach(index); index = draw()) {
      start(index, producer);
      producer.await_demand();
    }
    if (lane() != 0) return;
    producer.wait_if_early();
    // Each block has stopped at one number beyond the work tiles, and the last clears the counter.
    if (index == tiles_.end + arguments_.workers - 1)
      store_word(reinterpret_cast<char*>(arguments_.tiles_taken), 0);
    if (worker >= folding_.slots.capacity) return;
    if (worker == 0) store_word(folding_.slots.used(), slots_.end);
    // The combine kernel reads its first records without waiting for that number.
    if (worker >= slots_.end) keep(static_cast<int>(worker), {});
  }

 private:
  static constexpr int kUnsplit = 1 << 30;
  /// The rows before a packed batch and those after it count as sequences.
  static constexpr int kOutside = Tile::kPacked ? 1 : 0;

  /// What a sequence has in each of the head tiles.
  struct Extent {
    int tiles;
    int longest;  ///< in blocks of keys, roughly
    int shortest;
    int keys;
  };

  /// A running sum over the sequences, of which the lanes hold 32 at a time.
  struct Offsets {
    __forceinline__ void add(int own) {
      begin = end + sum_before_lane(own);
      end += ptx::sum_of_lanes(own);
    }

    u32 begin = 0;  ///< of the lane's sequence
    u32 end = 0;    ///< of the last lane's
  };

  [[nodiscard]] __forceinline__ int end_of_batch() const {
    return problem_.ragged.batch_size + kOutside;
  }

  /// In a mixed batch it also calls visit(sequence), if that is a request.
  template <class Visit>
  [[nodiscard]] __forceinline__ Extent extent_of(int batch, Visit visit) const {
    if (batch >= end_of_batch()) return {};
    const Tile tile = Tile::of_sequence(problem_, batch, used_);
    const Sequence& sequence = tile.own_sequence;
    if (Traits::kIsMixed && tile.is_in_batch(problem_)) visit(sequence);
    if (sequence.queries == 0 || (Traits::kIsMixed && tile.is_decoded(problem_))) return {};
    const auto seen_by = [&](int begin, int end) {
      if constexpr (kVariant.sparse) return max_of(problem_.key_indices.count, 1);
      const Range keys =
          sequence.seen_by_any<kVariant>({max_of(begin, 0), min_of(end, sequence.queries)});
      return keys.begin < keys.end ? keys.end - keys.begin : 1;
    };
    const int first = seen_by(0, folding_.queries.value());
    const int last = seen_by(sequence.queries - folding_.queries.value(), sequence.queries);
    return {query_tiles(sequence),
            static_cast<int>(ceil_div<u32>(max_of(first, last), Traits::kKeys)),
            static_cast<int>(ceil_div<u32>(min_of(first, last), Traits::kKeys)),
            seen_by(0, sequence.queries)};
  }

  [[nodiscard]] __forceinline__ int query_tiles(const Sequence& sequence) const {
    return folding_.queries.divide(sequence.queries - 1).quotient + 1;
  }

  /// Each lane tries another number of splits.
  [[nodiscard]] __forceinline__ int choose_split_blocks() const {
    if (folding_.split_blocks > 0) return folding_.split_blocks;
    TileWork work{};
    MixedLoad<kVariant> load;
#pragma unroll 1
    for (int batch = static_cast<int>(lane()) - kOutside; batch < end_of_batch(); batch += 32) {
      const Extent own =
          extent_of(batch, [&](const Sequence& request) { load.add(problem_, request); });
      const auto tiles = static_cast<float>(own.tiles * folding_.head_tiles.value());
      work.tiles += tiles;
      work.blocks += tiles * static_cast<float>(own.longest + own.shortest) / 2;
      work.padded_blocks += tiles * static_cast<float>(own.longest);
      work.longest = max_of(work.longest, own.longest);
      work.memory += static_cast<float>(own.keys) * folding_.key_memory;
    }
    work = {sum_of_lanes<32>(work.tiles),         sum_of_lanes<32>(work.blocks),
            sum_of_lanes<32>(work.padded_blocks), ptx::max_of_lanes(work.longest),
            sum_of_lanes<32>(work.memory),        problem_.ragged.batch_size == 1};
    if (work.longest <= TileWork::kFewestSplitBlocks) return kUnsplit;

    static_assert(TileWork::kCandidates == 32);
    const auto capacity = static_cast<float>(folding_.slots.capacity);
    const float fraction = Traits::kIsMixed ? load.fractions().prefill : 1;
    const int sms = max_of(static_cast<int>(fraction * static_cast<float>(arguments_.workers)), 1);
    const Splitting own = kVariant.invariant
                              ? work.with_segments(lane() % 2 != 0, segment_blocks(Traits::kKeys),
                                                   static_cast<float>(sms), folding_.split_size)
                              : work.with(TileWork::candidate(static_cast<int>(lane())),
                                          static_cast<float>(sms), folding_.split_size, capacity);
    const float time = own.slots <= capacity ? own.time : ptx::infinity();
    // Positive floats are ordered like their bits, of which the lowest give way to the lane.
    const int best = ptx::min_of_lanes(static_cast<int>((bits_of(time) & ~31U) | lane())) % 32;
    return static_cast<int>(ptx::broadcast(own.blocks, best));
  }

  /// Moves on until a lane has the sequence of that work tile. False at the end of the batch.
  __forceinline__ bool reach(u32 index) {
    while (index >= tiles_.end) {
      if (first_batch_ + 32 >= end_of_batch()) return false;
      first_batch_ += 32;
      const Extent own = extent_of(first_batch_ + static_cast<int>(lane()), [](const Sequence&) {});
      splits_ = splits_of(own.longest);
      const int tiles = own.tiles * folding_.head_tiles.value() * splits_;
      tiles_.add(tiles);
      slots_.add(splits_ > 1 ? tiles : 0);
    }
    return true;
  }

  [[nodiscard]] __forceinline__ int splits_of(int blocks) const {
    return blocks > split_blocks_ ? ceil_div<u32>(blocks, split_blocks_) : 1;
  }

  __forceinline__ void start(u32 index, Producer& producer) const {
    const int owner = ptx::sum_of_lanes(tiles_.begin <= index ? 1 : 0) - 1;
    const u32 own_index = index - ptx::broadcast(tiles_.begin, owner);
    const int most_splits = static_cast<int>(ptx::broadcast(splits_, owner));
    const u32 first_slot = ptx::broadcast(slots_.begin, owner);
    if (lane() != 0) return;

    Tile tile = Tile::of_sequence(problem_, first_batch_ + owner, used_);
    const Sequence& sequence = tile.own_sequence;
    const u32 tiles = query_tiles(sequence) * folding_.head_tiles.value();
    const int split = most_splits > 1 ? static_cast<int>(own_index / tiles) : 0;
    const int number = static_cast<int>(own_index - split * tiles);
    const auto [from_end, head_tile] = folding_.head_tiles.divide(number);
    const auto [kv_head, in_group] = folding_.group_tiles.divide(head_tile);
    const int member = in_group * folding_.heads;
    const int heads = min_of(problem_.group.value() - member, folding_.heads);
    tile.head = kv_head * problem_.group.value() + member;
    tile.first_query = sequence.queries - (from_end + 1) * folding_.queries.value();

    const Range queries{tile.first_query, tile.first_query + folding_.queries.value()};
    const auto walk = kVariant.sparse ? Traits::Walk::over_entries(problem_.key_indices.count)
                                      : Traits::Walk::over(sequence, queries, queries,
                                                           -Traits::spare_keys(sequence));
    producer.wait_if_early();
    if (most_splits == 1) return producer.start({walk, tile, heads});

    // A tile with few keys has fewer splits than its sequence.
    const int splits = min_of(splits_of(walk.end_of_splits() - walk.blocks.begin), most_splits);
    const int slot = static_cast<int>(first_slot) + number * most_splits + split;
    const bool fills_slot = splits > 1 && split < splits;
    keep(slot, {tile.batch, tile.head, heads, tile.first_query_row() + tile.first_query,
                Range{0, sequence.queries}.from(tile.first_query), split, fills_slot ? splits : 0});
    if (split < splits)
      producer.start(
          {walk.split(split, splits, split_blocks_), tile, heads, fills_slot ? slot : -1});
  }

  __forceinline__ void keep(int slot, const SplitRecord& record) const {
    const MessageChunks<SplitRecord> both{.message = record};
    ptx::store_global(folding_.slots.record(slot), both.chunks[0]);
    ptx::store_global(folding_.slots.record(slot) + kChunkBytes, both.chunks[1]);
  }

  const HopperForwardArguments& arguments_;
  const ForwardProblem& problem_;
  const Folding& folding_;
  int used_;
  int split_blocks_;
  int first_batch_ = -kOutside - 32;
  int splits_ = 1;  // of the lane's sequence
  Offsets tiles_;
  Offsets slots_;
};

}  // namespace tileattn::device::hopper
