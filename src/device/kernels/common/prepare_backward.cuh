// What comes before every backward pass. Four warps fill one slot of the table of RowStats, and
// zero the dQ of the queries that see no key, which a later kernel may then pass over.
//
// Roles     Eight lanes share a row, and each finishes the row of another pass. A block has one
//           slot, or else fills a whole SM and takes several slots at a time until none is left.
// Barriers  None, and there is no shared memory.
#pragma once

#include "device/attention/query_tile.cuh"
#include "device/attention/residual.cuh"
#include "device/attention/row_stats.cuh"
#include "device/attention/saved_row.cuh"

namespace tileattn::device {

template <BackwardConfig kConfig, Variant kVariant>
class PrepareBackward {
 public:
  using Arguments = PrepareBackwardArguments;
  static constexpr int kThreads = 32 * kConfig.warps;
  static constexpr int kCtasPerSm = Arguments::kWarpsPerSm / kConfig.warps;

  static __forceinline__ void run(const Arguments& arguments) {
    constexpr int kSlots = kThreads / kSlotThreads;
    ptx::wait_for_earlier_kernels();
    ptx::let_later_kernels_start();
    const Range& slots = arguments.slots;
    if constexpr (kSlots == 1) {
      // Going backwards leaves in the L2 the dO that the next kernel reads first.
      PrepareBackward(arguments, slots.end - 1 - ptx::block_index()).fill_slot();
    } else {
      const int own = static_cast<int>(warp()) / (kSlotThreads / 32);
#pragma unroll 1
      for (int slot = slots.begin + own * arguments.blocks + ptx::block_index(); slot < slots.end;
           slot += arguments.blocks * kSlots) {
        PrepareBackward(arguments, slot).fill_slot();
      }
    }
  }

 private:
  static constexpr int kSlotThreads = 32 * Arguments::kSlotWarps;
  static constexpr Element kElement = kConfig.element;
  static constexpr int kChunkElements = chunk_elements(kElement);
  static constexpr int kRowLanes = 8;
  static constexpr int kPasses = StatsTable::kSlotRows * kRowLanes / kSlotThreads;
  static_assert(kPasses == kRowLanes, "each lane finishes one row");
  static constexpr int kPassesAtOnce = 4;
  static constexpr int kPassRows = 32 / kRowLanes;  // of a warp

  using Tile = QueryTile<kElement, kVariant>;

  using Products = OutputProducts;

  struct Row : SavedRow {
    Products products;
  };

  __forceinline__ PrepareBackward(const Arguments& arguments, int slot)
      : arguments_(arguments),
        problem_(arguments.problem),
        tile_(problem_.forward, arguments.order[slot], StatsTable::kSlotRows),
        queries_{0, tile_.sequence(problem_.forward).queries},
        first_query_(tile_.first_query - problem_.stats.spare_rows(queries_.end)),
        record_(problem_.stats.first_record(tile_, tile_.head) +
                tile_.first_query / RowStats::kRows) {}

  __forceinline__ void fill_slot() const {
    const int own_pass = ptx::thread_index() % kRowLanes;
    Row own = read_row(row_of(own_pass));
    if (tile_.is_in_batch(problem_.forward)) {
#pragma unroll 1
      for (int first = 0; first < kPasses; first += kPassesAtOnce) {
        if (!ptx::any_lane(first_query_ + row_of(first) < queries_.end)) break;
        Products products[kPassesAtOnce] = {};
        multiply_rows(first, products);
        const Products sums = sum_across_row(products);
        if (own_pass / kPassesAtOnce == first / kPassesAtOnce) own.products = sums;
      }
    }
    const bool has_maxima = has_huge_lse();
    write_row(row_of(own_pass), own, has_maxima);
    if (rank() < StatsTable::kSlotRecords) finish_record(rank(), has_maxima);
  }

  /// In the whole slot. Each warp looks for itself, so that none waits for another.
  [[nodiscard]] __forceinline__ bool has_huge_lse() const {
    bool is_huge = false;
#pragma unroll
    for (int first = 0; first < StatsTable::kSlotRows; first += 32) {
      const int row = first + static_cast<int>(lane_afresh());
      const float lse = queries_.holds(first_query_ + row) ? read(problem_.forward.lse, row) : 0;
      is_huge |= SavedRow{lse}.is_huge();
    }
    return ptx::any_lane(is_huge);
  }

  __forceinline__ void multiply_rows(int first_pass, Products (&products)[kPassesAtOnce]) const {
    const ForwardProblem& forward = problem_.forward;
    const int row = row_of(first_pass);
    const Range rows = queries_.from(first_query_ + row);
    for (int first = 0; first < forward.dim_v; first += kRowLanes * kChunkElements) {
      const int column = first + ptx::thread_index() % kRowLanes * kChunkElements;
      Chunk outs[kPassesAtOnce] = {};
      Chunk gradients[kPassesAtOnce] = {};
      u64 residuals[kPassesAtOnce] = {};
      const auto load = [&](auto& to, const auto& tensor, int offset, bool exists, auto read) {
        const char* address = at(tensor, row) + offset;
#pragma unroll
        for (int pass = 0; pass < kPassesAtOnce; ++pass) {
          if (exists && rows.holds(pass * kPassRows)) to[pass] = read(address);
          address = ptx::opaque(address + kPassRows * tensor.row_stride);
        }
      };
      // The next kernel reads dO again, so the others leave the L2 to it.
      load(outs, forward.out, bytes_of(kElement, column), column < forward.dim_v,
           [](const char* address) { return ptx::load_global_once(address); });
      load(gradients, problem_.d_out, bytes_of(kElement, column), column < forward.dim_v,
           [](const char* address) { return ptx::load_global(address); });
      load(residuals, forward.saved.residuals, column, column < forward.saved.residuals.row_stride,
           [](const char* address) { return ptx::load_bits_once(address); });
#pragma unroll
      for (int pass = 0; pass < kPassesAtOnce; ++pass) {
        const auto [bytes] = in_column_order(bit_cast<Residuals>(residuals[pass]));
        auto& [of_rounded, of_unrounded] = products[pass];
#pragma unroll
        for (int n = 0; n < kChunkElements; ++n) {
          const float out = ptx::unpack<kElement>(outs[pass].pairs[n / 2], n % 2);
          const float gradient = ptx::unpack<kElement>(gradients[pass].pairs[n / 2], n % 2);
          of_rounded = ptx::fma(out, gradient, of_rounded);
          of_unrounded =
              ptx::fma(unrounded<kElement>(out, bytes[n / 4], n % 4), gradient, of_unrounded);
        }
      }
    }
  }

  /// Gives a row's lanes n and n + 4 the sum of their products[n]. Each exchange halves what a lane
  /// still holds.
  static __forceinline__ Products sum_across_row(const Products (&products)[kPassesAtOnce]) {
    const auto fold = [](Products of_lower, Products of_upper, int bit) {
      const bool is_upper = (lane() & bit) != 0;
      const Products kept = is_upper ? of_upper : of_lower;
      const Products sent = is_upper ? of_lower : of_upper;
      return Products{kept.rounded + ptx::shuffle_xor(sent.rounded, bit),
                      kept.unrounded + ptx::shuffle_xor(sent.unrounded, bit)};
    };
    const Products even = fold(products[0], products[2], 2);
    const Products half = fold(even, fold(products[1], products[3], 2), 1);
    return fold(half, half, 4);
  }

  [[nodiscard]] __forceinline__ Row read_row(int row) const {
    if (!queries_.holds(first_query_ + row)) return {{.lse = -ptx::infinity()}};
    const u64 keys = ptx::load_bits<sizeof(RowSum)>(at(problem_.forward.saved.row_sums, row));
    return {{.lse = read(problem_.forward.lse, row),
             .d_lse = arguments_.d_lse.data != nullptr ? read(arguments_.d_lse, row) : 0,
             .keys = bit_cast<RowSum>(keys)}};
  }

  __forceinline__ void write_row(int row, const Row& own, bool has_maxima) const {
    const ForwardProblem& forward = problem_.forward;
    const RowTerms terms(own, forward.scalars.unit,
                         read_sink<kElement>(forward, tile_.batch, tile_.head));
    const float product = terms.product(own.products);
    const float delta = terms.delta(product);

    const StatsTable& stats = problem_.stats;
    const u32 record = record_ + row / RowStats::kRows;
    const u32 place = row % RowStats::kRows;
    ptx::store_global(stats.at(record) + place * sizeof(float), terms.shift());
    ptx::store_global(stats.at(record) + place * sizeof(float) + kDeltasOffset, delta);
    if (has_maxima) ptx::store_global(stats.maximum(record, place), terms.max());
    if (forward.sinks.data != nullptr)
      ptx::store_global(stats.d_sink(record, place), terms.d_sink(delta));
    if (forward.bias.rows.data != nullptr)
      ptx::store_global(stats.d_s_sum(record, place), terms.d_s_sum(product));

    const Range seen = tile_.sequence(forward).template seen_by<kVariant>(first_query_ + row);
    const bool sees_any = seen.begin < seen.end && (!kVariant.listed || own.keys.sum != 0);
    if (!queries_.holds(first_query_ + row) || sees_any) return;
    for (int column = 0; column < forward.dim; column += kChunkElements) {
      ptx::store_global(at(problem_.d_q, row) + bytes_of(kElement, column), Chunk{});
    }
  }

  __forceinline__ void finish_record(int index, bool has_maxima) const {
    const u32 record = record_ + index;
    ptx::store_global(problem_.stats.at(record) + kWithMaximaOffset,
                      Chunk{has_maxima ? record + 1 : 0});
    char* counter = reinterpret_cast<char*>(arguments_.counters + record);
    store_word(counter, 0);
    if (record == 0) store_word(counter - sizeof(u32), 0);
  }

  template <class Byte>
  [[nodiscard]] __forceinline__ Byte* at(const Tensor<Byte>& tensor, int row) const {
    return tensor.at(tile_.batch, tile_.head, tile_.first_query_row() + first_query_ + row);
  }
  template <class Byte>
  [[nodiscard]] __forceinline__ float read(const Tensor<Byte>& tensor, int row) const {
    return as_float(ptx::load_bits<4>(at(tensor, row)));
  }

  /// Among the threads of the slot.
  static __forceinline__ int rank() { return static_cast<u32>(ptx::thread_index()) % kSlotThreads; }

  static __forceinline__ int row_of(int pass) {
    return (rank() / 32 * kPasses + pass) * kPassRows + lane() / kRowLanes;
  }

  const Arguments& arguments_;
  const BackwardProblem& problem_;
  Tile tile_;
  Range queries_;
  int first_query_;
  u32 record_;
};

}  // namespace tileattn::device
