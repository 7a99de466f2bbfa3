// What comes before every backward pass. A block fills one slot of the table of RowStats, and
// zeroes the dQ of the queries that see no key, which a later kernel may then pass over.
//
// Roles     Eight lanes share a row. At the end a warp looks for a huge LSE in each record.
// Shared    [ whether each row has one ]
#pragma once

#include "device/attention/query_tile.cuh"
#include "device/attention/row_stats.cuh"
#include "device/ptx/dependency.cuh"

namespace tileattn::device {

template <BackwardConfig kConfig, Variant kVariant>
class PrepareBackward {
 public:
  using Arguments = PrepareBackwardArguments;
  static constexpr int kThreads = Arguments::kThreads;
  static constexpr int kCtasPerSm = 4;

  static __forceinline__ void run(const Arguments& arguments) {
    ptx::let_later_kernels_start();
    const PrepareBackward kernel(arguments);
    // Each of a row's first lanes finishes the row of another pass.
    const int own_pass = ptx::thread_index() % kRowLanes;
    const Row own = own_pass < kPasses ? kernel.read_row(row_of(own_pass)) : Row{};
    float products[kPasses] = {};
    if (kernel.tile_.is_a_sample(arguments.problem.forward)) kernel.multiply_rows(products);
    float own_product = 0;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const float sum = sum_of_lanes<kRowLanes>(products[pass]);
      if (pass == own_pass) own_product = sum;
    }
    if (own_pass < kPasses) kernel.write_row(row_of(own_pass), own, own_product);
    ptx::sync_block();
    if (ptx::thread_index() < 32 * StatsTable::kSlotRecords) {
      kernel.finish_record(ptx::thread_index() / 32);
    }
  }

 private:
  static constexpr Element kElement = kConfig.element;
  static constexpr int kRowLanes = 8;
  static constexpr int kPasses = StatsTable::kSlotRows * kRowLanes / kThreads;
  /// Up to here, rounding the LSE in base 2 changes a weight by less than fp16 would.
  static constexpr float kLargestPlainLse = 1024;

  using Tile = QueryTile<kElement, kVariant>;

  struct Row {
    float lse;
    float d_lse;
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

  __forceinline__ void multiply_rows(float (&products)[kPasses]) const {
    for (int column = first_column(); column < problem_.forward.dim_v;
         column += kRowLanes * kChunkElements) {
      Chunk outs[kPasses] = {};
      Chunk gradients[kPasses] = {};
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (!queries_.holds(first_query_ + row_of(pass))) continue;
        outs[pass] = ptx::load_global(at(problem_.forward.out, row_of(pass)) + 2 * column);
        gradients[pass] = ptx::load_global(at(problem_.d_out, row_of(pass)) + 2 * column);
      }
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll
        for (int n = 0; n < kChunkElements; ++n) {
          products[pass] =
              ptx::fma(ptx::unpack<kElement>(outs[pass].pairs[n / 2], n % 2),
                       ptx::unpack<kElement>(gradients[pass].pairs[n / 2], n % 2), products[pass]);
        }
      }
    }
  }

  [[nodiscard]] __forceinline__ Row read_row(int row) const {
    if (!queries_.holds(first_query_ + row)) return {-ptx::infinity(), 0};
    return {read(problem_.forward.lse, row),
            arguments_.d_lse.data != nullptr ? read(arguments_.d_lse, row) : 0};
  }

  __forceinline__ void write_row(int row, Row known, float product) const {
    const bool is_void = known.lse == -ptx::infinity();
    char* shift =
        problem_.stats.at(record_ + row / RowStats::kRows) + row % RowStats::kRows * sizeof(float);
    ptx::store_global(shift,
                      is_void ? known.lse : ptx::multiply(-known.lse, arguments_.shift_unit));
    ptx::store_global(shift + kDeltasOffset, is_void ? 0 : product - known.d_lse);
    ptx::store_shared(flag_of(row), u32{!is_void && ptx::abs(known.lse) > kLargestPlainLse});

    const Range seen =
        tile_.sequence(problem_.forward).template seen_by<kVariant>(first_query_ + row);
    if (!queries_.holds(first_query_ + row) || seen.begin < seen.end) return;
    for (int column = 0; column < problem_.forward.dim; column += kChunkElements) {
      ptx::store_global(at(problem_.d_q, row) + 2 * column, Chunk{});
    }
  }

  __forceinline__ void finish_record(int index) const {
    u32 first, second;
    ptx::load_shared(flag_of(index * RowStats::kRows + lane()), first);
    ptx::load_shared(flag_of(index * RowStats::kRows + lane() + 32), second);
    const bool has_huge_lse = ptx::any_lane((first | second) != 0);
    if (lane() != 0) return;
    const u32 record = record_ + index;
    ptx::store_global(problem_.stats.at(record) + kHugeFlagOffset, Chunk{has_huge_lse});
    if (arguments_.counters == nullptr) return;
    char* counter = reinterpret_cast<char*>(arguments_.counters + record);
    store_word(counter, 0);
    if (record == 0) store_word(counter - sizeof(u32), 0);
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
  static __forceinline__ int first_column() {
    return ptx::thread_index() % kRowLanes * kChunkElements;
  }
  /// A warp finishes four rows of each pass, which would share banks.
  static __forceinline__ u32 flag_of(u32 row) {
    return ptx::shared_memory() + (row ^ row / 32 * 4) * sizeof(u32);
  }

  const Arguments& arguments_;
  const BackwardProblem& problem_;
  Tile tile_;
  Range queries_;
  int first_query_;
  u32 record_;
};

}  // namespace tileattn::device
