// What comes before every backward pass. A block fills one slot of the table of RowStats, and
// zeroes the dQ of the queries that see no key, which a later kernel may then pass over.
//
// Roles     Eight lanes share a row. Each of the first four finishes the row of one pass.
// Shared    [ whether each warp has met a huge LSE ]
#pragma once

#include "device/attention/query_tile.cuh"
#include "device/attention/residual.cuh"
#include "device/attention/row_stats.cuh"
#include "device/attention/softmax.cuh"
#include "device/ptx/dependency.cuh"

namespace tileattn::device {

template <BackwardConfig kConfig, Variant kVariant>
class PrepareBackward {
 public:
  using Arguments = PrepareBackwardArguments;
  static constexpr int kThreads = Arguments::kThreads;
  static constexpr int kCtasPerSm = 3;

  static __forceinline__ void run(const Arguments& arguments) {
    ptx::let_later_kernels_start();
    const PrepareBackward kernel(arguments);
    const int own_pass = ptx::thread_index() % kRowLanes;
    const bool has_row = own_pass < kPasses;
    Row own = has_row ? kernel.read_row(row_of(own_pass)) : Row{};
    Products products[kPasses] = {};
    if (kernel.tile_.is_a_sample(arguments.problem.forward)) kernel.multiply_rows(products);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const Products sums{sum_of_lanes<kRowLanes>(products[pass].rounded),
                          sum_of_lanes<kRowLanes>(products[pass].unrounded)};
      if (pass == own_pass) own.products = sums;
    }
    const bool has_maxima = any_thread(own.is_huge());
    if (has_row) kernel.write_row(row_of(own_pass), own, has_maxima);
    if (ptx::thread_index() < StatsTable::kSlotRecords) {
      kernel.finish_record(ptx::thread_index(), has_maxima);
    }
  }

 private:
  static constexpr Element kElement = kConfig.element;
  static constexpr int kRowLanes = 8;
  static constexpr int kPasses = StatsTable::kSlotRows * kRowLanes / kThreads;
  /// Up to here, rounding the LSE in base 2 changes a weight by less than fp16 would.
  static constexpr float kLargestPlainLse = 1024;

  using Tile = QueryTile<kElement, kVariant>;

  /// dO · O, without the residuals and with them.
  struct Products {
    float rounded;
    float unrounded;
  };

  struct Row {
    [[nodiscard]] __forceinline__ bool is_void() const { return lse == -ptx::infinity(); }
    [[nodiscard]] __forceinline__ bool is_huge() const {
      return !is_void() && ptx::abs(lse) > kLargestPlainLse;
    }

    float lse;
    float d_lse;
    RowSum keys;
    Products products;
  };

  /// The blocks go backwards, which leaves in the L2 the dO that the next kernel reads first.
  explicit __forceinline__ PrepareBackward(const Arguments& arguments)
      : arguments_(arguments),
        problem_(arguments.problem),
        tile_(problem_.forward, arguments.order[arguments.tiles - 1 - ptx::block_index()],
              StatsTable::kSlotRows),
        queries_{0, tile_.sequence(problem_.forward).queries},
        first_query_(tile_.first_query - problem_.stats.spare_rows(queries_.end)),
        record_(problem_.stats.first_record(tile_, tile_.head) +
                tile_.first_query / RowStats::kRows) {}

  __forceinline__ void multiply_rows(Products (&products)[kPasses]) const {
    const ForwardProblem& forward = problem_.forward;
    for (int first = 0; first < forward.dim_v; first += kRowLanes * kChunkElements) {
      const int column = first + ptx::thread_index() % kRowLanes * kChunkElements;
      Chunk outs[kPasses] = {};
      Chunk gradients[kPasses] = {};
      u64 residuals[kPasses] = {};
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const int row = row_of(pass);
        if (!queries_.holds(first_query_ + row)) continue;
        if (column < forward.saved.residuals.row_stride) {
          residuals[pass] = ptx::load_bits<8>(at(forward.saved.residuals, row) + column);
        }
        if (column >= forward.dim_v) continue;
        outs[pass] = ptx::load_global(at(forward.out, row) + 2 * column);
        gradients[pass] = ptx::load_global(at(problem_.d_out, row) + 2 * column);
      }
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const auto [bytes] = in_column_order(bit_cast<Residuals>(residuals[pass]));
        auto& [of_rounded, of_unrounded] = products[pass];
#pragma unroll
        for (int n = 0; n < kChunkElements; ++n) {
          const float out = ptx::unpack<kElement>(outs[pass].pairs[n / 2], n % 2);
          const float gradient = ptx::unpack<kElement>(gradients[pass].pairs[n / 2], n % 2);
          of_rounded = ptx::fma(out, gradient, of_rounded);
          of_unrounded =
              ptx::fma(unrounded<kElement>(out, bytes[n / 4] >> n % 4 * 8), gradient, of_unrounded);
        }
      }
    }
  }

  [[nodiscard]] __forceinline__ Row read_row(int row) const {
    if (!queries_.holds(first_query_ + row)) return {.lse = -ptx::infinity()};
    return {.lse = read(problem_.forward.lse, row),
            .d_lse = arguments_.d_lse.data != nullptr ? read(arguments_.d_lse, row) : 0,
            .keys = bit_cast<RowSum>(ptx::load_bits<8>(at(problem_.forward.saved.row_sums, row)))};
  }

  __forceinline__ void write_row(int row, const Row& own, bool has_maxima) const {
    const ForwardProblem& forward = problem_.forward;
    const bool has_sink = forward.sinks.data != nullptr;
    const SinkSplit split(own.keys, forward.scaling.unit,
                          has_sink ? tile_.read(forward.sinks) : -ptx::infinity());
    // After a merge the call's own keys have only a share, and its residuals are not the output's.
    const bool is_merged = !is_same_lse(split.lse(), own.lse);
    const float log2_share = is_merged ? (split.lse() - own.lse) * kLog2e : 0;
    const float product = is_merged ? own.products.rounded : own.products.unrounded;
    const float delta = own.is_void() ? 0 : product - own.d_lse;

    float shift = -own.lse * kLog2e;
    if (own.is_huge()) shift = ptx::log2(split.of_keys()) - ptx::log2(own.keys.sum) + log2_share;
    if (own.is_void() || (own.is_huge() && own.keys.sum == 0)) shift = -ptx::infinity();

    const StatsTable& stats = problem_.stats;
    const u32 record = record_ + row / RowStats::kRows;
    const u32 place = row % RowStats::kRows;
    ptx::store_global(stats.at(record) + place * sizeof(float), shift);
    ptx::store_global(stats.at(record) + place * sizeof(float) + kDeltasOffset, delta);
    if (has_maxima)
      ptx::store_global(stats.maximum(record, place), own.is_huge() ? own.keys.max : 0);
    if (has_sink) {
      const float probability = own.is_void() ? 0 : split.of_sink() * ptx::exp2(log2_share);
      ptx::store_global(stats.d_sink(record, place), -probability * delta);
    }

    const Range seen = tile_.sequence(forward).template seen_by<kVariant>(first_query_ + row);
    if (!queries_.holds(first_query_ + row) || seen.begin < seen.end) return;
    for (int column = 0; column < forward.dim; column += kChunkElements) {
      ptx::store_global(at(problem_.d_q, row) + 2 * column, Chunk{});
    }
  }

  __forceinline__ void finish_record(int index, bool has_maxima) const {
    const u32 record = record_ + index;
    ptx::store_global(problem_.stats.at(record) + kWithMaximaOffset,
                      Chunk{has_maxima ? record + 1 : 0});
    if (arguments_.counters == nullptr) return;
    char* counter = reinterpret_cast<char*>(arguments_.counters + record);
    store_word(counter, 0);
    if (record == 0) store_word(counter - sizeof(u32), 0);
  }

  static __forceinline__ bool is_same_lse(float own, float given) {
    return ptx::abs(own - given) <= 0x1p-14F + kLseRounding * ptx::abs(given);
  }

  static __forceinline__ bool any_thread(bool vote) {
    const u32 own_warp = warp();
    const bool of_warp = ptx::any_lane(vote);
    if (lane() == 0) ptx::store_shared(ptx::shared_memory() + own_warp * sizeof(u32), u32{of_warp});
    ptx::sync_block();
    u32 of_other;
    ptx::load_shared(ptx::shared_memory() + lane() % (kThreads / 32) * sizeof(u32), of_other);
    return ptx::any_lane(of_other != 0);
  }

  template <class Byte>
  [[nodiscard]] __forceinline__ Byte* at(const Tensor<Byte>& tensor, int row) const {
    return tensor.at(tile_.sample, tile_.head, tile_.first_query_row() + first_query_ + row);
  }
  template <class Byte>
  [[nodiscard]] __forceinline__ float read(const Tensor<Byte>& tensor, int row) const {
    return as_float(ptx::load_bits<4>(at(tensor, row)));
  }

  static __forceinline__ int row_of(int pass) {
    return (pass * kThreads + ptx::thread_index()) / kRowLanes;
  }
  const Arguments& arguments_;
  const BackwardProblem& problem_;
  Tile tile_;
  Range queries_;
  int first_query_;
  u32 record_;
};

}  // namespace tileattn::device
