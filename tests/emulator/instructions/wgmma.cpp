// wgmma, one warp's 16 rows at a time. Operands are read at the start and must be the same at the
// wait; until then the accumulator's registers hold poison and must keep it.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "instructions/numbers.hpp"
#include "machine/async_proxy.hpp"
#include "machine/memory.hpp"
#include "machine/rendezvous.hpp"
#include "machine/tensor_map.hpp"

namespace emulator {
namespace {

using Lanes = std::array<Wgmma, 32>;
constexpr int kInner = 16;
constexpr u32 kPoisonBits = 0xffffffff;

class SharedMatrix {
 public:
  SharedMatrix(u64 descriptor, Site site)
      : start_((descriptor & 0x3fff) << 4),
        leading_((descriptor >> 16 & 0x3fff) << 4),
        stride_((descriptor >> 32 & 0x3fff) << 4),
        row_bytes_(256 >> (descriptor >> 62)),
        site_(site) {
    if (descriptor >> 62 == 0) fault(site, "that swizzle is not emulated");
  }

  /// Eight elements along the contiguous axis. A row that is wider than the swizzle goes on in
  /// another panel.
  void read(u32 row, u32 column, std::uint16_t* to) const {
    const u32 byte = 2 * column;
    const u32 panel = byte >> std::countr_zero(row_bytes_);
    const u32 address = start_ + row / 8 * stride_ + row % 8 * row_bytes_ + panel * leading_ +
                        (byte - panel * row_bytes_);
    const u32 place = swizzled(address, row_bytes_);
    std::memcpy(to, checked_shared(place, 16, site_), 16);
    check_fenced(*current_thread().block, place, 16, site_);
  }

 private:
  u32 start_, leading_, stride_, row_bytes_;
  Site site_;
};

/// A as 16 rows of 16, then B as 16 rows of N. Two e4m3 along the inner axis count as one.
std::vector<std::uint16_t> read_operands(const Lanes& lanes, Site site) {
  const Wgmma& common = lanes[0];
  std::vector<std::uint16_t> operands((16 + common.columns) * kInner);
  std::uint16_t* const a = operands.data();
  std::uint16_t* const b = a + 16 * kInner;

  if (common.a_registers == nullptr) {
    const SharedMatrix matrix(common.a_descriptor, site);
    const int first_row = thread_index() / 32 % 4 * 16;
    for (int i = 0; i < 16 * kInner; i += 8) {
      if (common.a_holds_transpose) {
        std::uint16_t run[8];
        matrix.read(i / 16, first_row + i % 16, run);
        for (int j = 0; j < 8; ++j) a[(i % 16 + j) * kInner + i / 16] = run[j];
      } else {
        matrix.read(first_row + i / kInner, i % kInner, a + i);
      }
    }
  } else {
    for (int lane = 0; lane < 32; ++lane) {
      for (int r = 0; r < 4; ++r) {
        std::memcpy(a + (row_of(lane) + r % 2 * 8) * kInner + column_of(lane) + r / 2 * 8,
                    lanes[lane].a_registers + r, 4);
      }
    }
  }

  const SharedMatrix matrix(common.b_descriptor, site);
  for (int i = 0; i < common.columns * kInner; i += 8) {
    if (common.b_holds_transpose) {
      std::uint16_t run[8];
      matrix.read(i / kInner, i % kInner, run);
      for (int j = 0; j < 8; ++j) b[(i % kInner + j) * common.columns + i / kInner] = run[j];
    } else {
      matrix.read(i / common.columns, i % common.columns, b + i);
    }
  }
  return operands;
}

/// The terms lose what lies more than 13 bits below the largest, and so does their sum.
float truncated_sum(const std::array<float, 2 * kInner + 1>& terms) {
  const auto unit_below = [](float number) {
    const auto leading = std::bit_cast<float>(std::bit_cast<u32>(number) & 0x7f800000);
    return std::max(leading * 0x1p-13F, std::numeric_limits<float>::min());
  };
  float largest = 0;
  for (const float term : terms) largest = std::max(largest, std::abs(term));
  const float unit = unit_below(largest);
  float sum = 0;
  for (const float term : terms) sum += std::trunc(term / unit) * unit;
  return std::trunc(sum / unit_below(sum)) * unit_below(sum);
}

void multiply_fp8_into(std::vector<float>& c, const std::vector<std::uint16_t>& pairs,
                       int columns) {
  const auto& table = values_of(Element::e4m3);
  for (int index = 0; index < 16 * columns; ++index) {
    std::array<float, 2 * kInner + 1> terms{};
    for (int k = 0; k < kInner; ++k) {
      const u32 a = pairs[index / columns * kInner + k];
      const u32 b = pairs[16 * kInner + k * columns + index % columns];
      terms[2 * k] = table[a & 0xff] * table[b & 0xff];
      terms[2 * k + 1] = table[a >> 8] * table[b >> 8];
    }
    terms.back() = c[index];
    c[index] = truncated_sum(terms);
  }
}

void multiply_into(std::vector<float>& c, const std::vector<std::uint16_t>& operands,
                   const Wgmma& common) {
  if (common.element == Element::e4m3) return multiply_fp8_into(c, operands, common.columns);
  const auto& table = values_of(common.element);
  std::vector<float> values(operands.size());
  std::ranges::transform(operands, values.begin(), [&](std::uint16_t bits) { return table[bits]; });
  const int columns = common.columns;
  // As in mma.sync, the products are summed before they meet C. The two agree on a GPU too.
  for (int row = 0; row < 16; ++row) {
    float product[256] = {};
    for (int k = 0; k < kInner; ++k) {
      const float a = values[row * kInner + k];
      const float* b = &values[16 * kInner + k * columns];
      for (int column = 0; column < columns; ++column) product[column] += a * b[column];
    }
    for (int column = 0; column < columns; ++column) c[row * columns + column] += product[column];
  }
}

/// Calls f(register, element) for each register of each lane's accumulator.
template <class F>
void pair_up(const Lanes& lanes, std::vector<float>& matrix, F f) {
  const int columns = lanes[0].columns;
  for (int lane = 0; lane < 32; ++lane) {
    for (int r = 0; r < columns / 2; ++r) {
      const int row = row_of(lane) + r / 2 % 2 * 8;
      f(lanes[lane].c[r], matrix[row * columns + r / 4 * 8 + column_of(lane) + r % 2]);
    }
  }
}

void start(WgmmaQueue& queue, const Lanes& lanes, Site site) {
  if (!queue.fenced) fault(site, "wgmma needs a fence first");
  const auto [place, is_new] = queue.accumulators.try_emplace(lanes[0].c, 16 * lanes[0].columns);
  std::vector<float>& c = place->second;
  if (is_new) {
    pair_up(lanes, c, [](float& held, float& value) {
      value = std::exchange(held, std::bit_cast<float>(kPoisonBits));
    });
  }
  if (!lanes[0].add) std::ranges::fill(c, 0.0F);
  queue.pending.push_back({lanes, read_operands(lanes, site), queue.committed_groups});
  multiply_into(c, queue.pending.back().operands, lanes[0]);
}

void finish_oldest(WgmmaQueue& queue, Site site) {
  const Lanes lanes = queue.pending.front().lanes;
  if (read_operands(lanes, site) != queue.pending.front().operands) {
    fault(site, "an operand of a wgmma changed before its wait");
  }
  queue.pending.pop_front();
  const auto uses_c = [&](const PendingWgmma& later) { return later.lanes[0].c == lanes[0].c; };
  if (std::ranges::any_of(queue.pending, uses_c)) return;
  pair_up(lanes, queue.accumulators[lanes[0].c], [&](float& held, float value) {
    if (std::bit_cast<u32>(std::exchange(held, value)) != kPoisonBits) {
      fault(site, "the accumulator of a wgmma was written before its wait");
    }
  });
  queue.accumulators.erase(lanes[0].c);
}

template <class F>
void on_queue(const char* instruction, Site site, F f) {
  int nothing = 0;
  as_warp(instruction, site, nothing, [&](auto /*of_lane*/) { f(current_thread().warp->wgmmas); });
}

}  // namespace

void wgmma(Wgmma mine, Site site) {
  if (mine.a_registers != nullptr) current_thread().awaits_matrices = false;
  as_warp("wgmma", site, mine, [site](auto of_lane) {
    Lanes lanes{};
    for (int lane = 0; lane < 32; ++lane) lanes[lane] = of_lane(lane);
    start(current_thread().warp->wgmmas, lanes, site);
  });
}

void fence_wgmma(Site site) {
  on_queue("wgmma.fence", site, [](WgmmaQueue& queue) { queue.fenced = true; });
}

void commit_wgmma(Site site) {
  on_queue("wgmma.commit_group", site, [](WgmmaQueue& queue) { ++queue.committed_groups; });
}

void wait_for_wgmma(int pending_groups, Site site) {
  on_queue("wgmma.wait_group", site, [&](WgmmaQueue& queue) {
    while (!queue.pending.empty() &&
           queue.pending.front().group < queue.committed_groups - pending_groups) {
      finish_oldest(queue, site);
    }
    queue.fenced = false;
  });
}

}  // namespace emulator
