// The index arithmetic that host and kernels share.
#include <gtest/gtest.h>

#include <algorithm>
#include <climits>
#include <random>
#include <set>
#include <tuple>
#include <vector>

#include "device/shared/folding.hpp"
#include "device/shared/sequence.hpp"
#include "device/shared/swizzle.hpp"
#include "device/shared/tile_scheduler.hpp"
#include "device/shared/types.hpp"

namespace tileattn::device {
namespace {

TEST(Divisor, AgreesWithDivision) {
  std::mt19937 random(3);
  const auto any_size = [&] { return static_cast<int>(random() >> (1 + random() % 31)); };
  for (int trial = 0; trial < 50'000; ++trial) {
    const int value = std::max(any_size(), 1);
    const int last_multiple = INT_MAX / value * value;
    for (const int dividend : {0, any_size(), last_multiple - 1, last_multiple, INT_MAX}) {
      const auto [quotient, remainder] = Divisor(value).divide(dividend);
      ASSERT_EQ(quotient, dividend / value) << dividend << " / " << value;
      ASSERT_EQ(remainder, dividend % value);
    }
  }
}

TEST(TileOrder, VisitsEveryTileOnceAndLongTilesFirst) {
  constexpr int kBatchSize = 3;
  constexpr int kHeads = 4;
  constexpr int kBlocks = 5;
  for (int section_heads = 1; section_heads <= kBatchSize * kHeads; ++section_heads) {
    const TileOrder order(kBatchSize, kHeads, kBlocks, section_heads, 1 + section_heads * 7 % 13);
    std::set<std::tuple<int, int, int>> seen;
    for (int index = 0; index < kBatchSize * kHeads * kBlocks; ++index) {
      const auto [batch, head, block] = order[index];
      ASSERT_TRUE(batch >= 0 && batch < kBatchSize && head >= 0 && head < kHeads && block >= 0);
      ASSERT_TRUE(block == kBlocks - 1 || seen.contains({batch, head, block + 1}));
      ASSERT_TRUE(seen.insert({batch, head, block}).second);
    }
  }
}

/// Each worker's blocks of keys under a causal mask. Every tile must be assigned once.
std::vector<int> causal_loads(int batch_size, int heads, int blocks, Pairing pairing, int sms) {
  const PersistentScheduler schedule(batch_size, heads, blocks, pairing, sms);
  std::set<std::tuple<int, int, int>> seen;
  std::vector<int> loads(schedule.workers());
  for (u32 worker = 0; worker < schedule.workers(); ++worker) {
    schedule.for_each_tile(worker, [&](TileIndex tile) {
      EXPECT_TRUE(tile.batch < batch_size && tile.head < heads && tile.block >= 0 &&
                  tile.block < blocks);
      EXPECT_TRUE(seen.insert({tile.batch, tile.head, tile.block}).second);
      loads[worker] += tile.block + 1;
    });
  }
  EXPECT_EQ(seen.size(), batch_size * heads * blocks);
  return loads;
}

TEST(PersistentScheduler, AssignsEveryTileOnceAndLeavesNoWorkerIdle) {
  std::mt19937 random(5);
  const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
  for (int trial = 0; trial < 500; ++trial) {
    const auto loads =
        causal_loads(up_to(4), up_to(9), up_to(20), static_cast<Pairing>(trial % 3), up_to(30));
    EXPECT_GT(std::ranges::min(loads), 0);
  }
}

TEST(PersistentScheduler, EndsCausalWorkersTogetherWhereverTheLastRoundBegins) {
  for (const int blocks : {8, 33, 64, 128}) {
    for (int heads = 512 / blocks; heads < 1024 / blocks + 5; ++heads) {
      const auto [least, most] =
          std::ranges::minmax(causal_loads(1, heads, blocks, Pairing::pairs_then_ramp, 132));
      EXPECT_LE(most - least, 2 + blocks / 16) << heads << " heads of " << blocks;
    }
  }
}

TEST(Sequence, BlocksCoverWhatIsSeenAndMaskWhatIsNot) {
  constexpr Variant kWindow{.causal = true, .windowed = true};
  constexpr int kQueries = 8;
  constexpr int kKeys = 4;
  std::mt19937 random(7);
  const auto below = [&](int end) { return static_cast<int>(random() % end); };
  for (int trial = 0; trial < 5'000; ++trial) {
    const int queries = kQueries * (1 + below(4));
    const int keys = below(40);
    const int offset = below(100) - 50;
    const Reach reach{trial % 9 == 0 ? i64{1} << 60 : below(30),
                      trial % 7 == 0 ? i64{1} << 60 : below(30)};
    const Sequence sequence({0, queries}, {0, keys}, offset, reach);
    const int first = kQueries * below(queries / kQueries);
    const Range visited =
        blocks_meeting<kKeys>(sequence.seen_by_any<kWindow>({first, first + kQueries}));
    const Range clear =
        blocks_within<kKeys>(sequence.seen_by_all<kWindow>({first, first + kQueries}));
    for (int block = 0; block < 12; ++block) {
      int pairs = 0;
      for (int query = first; query < first + kQueries; ++query) {
        for (int key = block * kKeys; key < (block + 1) * kKeys; ++key) {
          const int ahead = key - query - offset;
          const bool sees = key < keys && -reach.back <= ahead && ahead <= reach.ahead;
          ASSERT_EQ(sequence.seen_by<kWindow>(query).holds(key), sees);
          pairs += sees ? 1 : 0;
        }
      }
      ASSERT_EQ(visited.holds(block), pairs > 0);
      ASSERT_EQ(clear.holds(block), pairs == kQueries * kKeys);
    }
  }
}

template <class Layout>
class Swizzle : public ::testing::Test {};
using Layouts =
    ::testing::Types<TileLayout<Element::bf16, 32, 32>, TileLayout<Element::bf16, 64, 96>,
                     TileLayout<Element::bf16, 64, 128>, TileLayout<Element::bf16, 128, 192>>;
TYPED_TEST_SUITE(Swizzle, Layouts);

TYPED_TEST(Swizzle, GivesEachChunkItsOwnPlaceAndEightRowsAllBanks) {
  std::set<u32> places;
  for (u32 column = 0; column < TypeParam::kColumns;
       column += chunk_elements(TypeParam::kElement)) {
    for (u32 first_row = 0; first_row < TypeParam::kRows; first_row += 8) {
      std::set<u32> bank_groups;
      for (u32 row = first_row; row < first_row + 8; ++row) {
        places.insert(TypeParam::offset(row, column));
        bank_groups.insert(TypeParam::offset(row, column) % 128);
      }
      EXPECT_EQ(bank_groups.size(), 8);
    }
  }
  EXPECT_EQ(places.size() * kChunkBytes, TypeParam::kBytes);
  EXPECT_EQ(*places.rbegin(), TypeParam::kBytes - kChunkBytes);
}

// The fused backward kernel would wait for ever if its two views of a tile disagreed.
TEST(Sequence, QueriesSeeTheKeysThatAreSeenByThem) {
  constexpr Variant kWindow{.causal = true, .windowed = true};
  std::mt19937 random(0);
  const auto draw = [&](int least, int most) {
    return std::uniform_int_distribution(least, most)(random);
  };
  const auto some_of = [&](int count) {
    const int first = draw(0, count - 1);
    return Range{first, draw(first + 1, count)};
  };
  for (int trial = 0; trial < 20'000; ++trial) {
    const Sequence sequence({0, draw(1, 12)}, {0, draw(1, 12)}, draw(-16, 16),
                            {draw(0, 14), draw(0, 14)});
    const Range queries = some_of(sequence.queries);
    const Range keys = some_of(sequence.keys);
    int pairs = 0;
    for (int query = queries.begin; query < queries.end; ++query) {
      for (int key = keys.begin; key < keys.end; ++key) {
        const bool sees = sequence.seen_by<kWindow>(query).holds(key);
        ASSERT_EQ(sequence.seeing<kWindow>(key).holds(query), sees);
        pairs += static_cast<int>(sees);
      }
    }
    const auto shares_any = [](Range one, Range other) {
      return one.begin < one.end && one.meets(other);
    };
    ASSERT_EQ(shares_any(sequence.seeing_any<kWindow>(keys), queries), pairs > 0);
    ASSERT_EQ(shares_any(sequence.seen_by_any<kWindow>(queries), keys), pairs > 0);
    ASSERT_EQ(sequence.seeing_all<kWindow>(keys).covers(queries),
              pairs == (queries.end - queries.begin) * (keys.end - keys.begin));
  }
}

/// Checks that the parts cover each step of a unit once, and fill its noted slots in order.
void expect_whole_unit(const std::vector<UnitPart>& parts, int steps, std::set<int>& slots) {
  const KvSplits noted = parts.front().splits(steps);
  int next_step = 0;
  int results = 0;
  for (const UnitPart& part : parts) {
    ASSERT_EQ(part.steps.begin, next_step);
    ASSERT_EQ(part.is_whole, parts.size() == 1);
    next_step = part.steps.end;
    const int own =
        results == 0 ? 1 : ceil_div(part.steps.end - part.steps.begin, part.split_steps);
    for (int slot = part.slot; slot < part.slot + own; ++slot) {
      ASSERT_EQ(slot, noted.first_slot + results++);
      ASSERT_TRUE(part.is_whole || slots.insert(slot).second);
    }
  }
  EXPECT_EQ(next_step, steps);
  EXPECT_EQ(results, noted.count);
}

// The scheduler writes to as many slots as this loop counts, and checks only Splitting::slots.
TEST(TileWork, BoundsTheSlotsOfAnyBatch) {
  std::mt19937 random(2);
  const auto up_to = [&](int most) { return std::uniform_int_distribution(1, most)(random); };
  for (int trial = 0; trial < 3000; ++trial) {
    std::vector<std::pair<int, int>> sequences(up_to(trial % 3 == 0 ? 1 : 40));
    TileWork work{};
    work.is_one_sequence = sequences.size() == 1;
    for (auto& [tiles, blocks] : sequences) {
      tiles = up_to(1 << up_to(6));
      blocks = up_to(1 << up_to(trial % 20 + 1));
      work.tiles += static_cast<float>(tiles);
      work.padded_blocks += static_cast<float>(tiles) * static_cast<float>(blocks);
      work.longest = std::max(work.longest, blocks);
    }
    work.blocks = work.padded_blocks;
    for (int index = 0; index < TileWork::kCandidates; ++index) {
      const Splitting splitting = work.with(TileWork::candidate(index), 132, 1, 792);
      int slots = 0;
      for (const auto& [tiles, blocks] : sequences) {
        const int own = ceil_div(blocks, splitting.blocks);
        slots += own > 1 ? tiles * own : 0;
      }
      ASSERT_LE(slots, splitting.slots) << trial;
    }
  }
}

TEST(TileWork, GivesRemaindersToTheSmsThatEqualSplitsLeaveIdle) {
  TileWork work{.tiles = 24,
                .blocks = 24 * 256,
                .padded_blocks = 24 * 256,
                .longest = 256,
                .memory = 0,
                .is_one_sequence = false};
  EXPECT_EQ(work.with(5, 132, 1, 792).blocks, 52);
  work.is_one_sequence = true;
  EXPECT_EQ(work.with(5, 132, 1, 792).blocks, 47);  // 12 SMs take two remainders of 21 each
  EXPECT_EQ(work.with(5, 132, 1, 120).blocks, 52);
}

TEST(AlignedSplits, HoldTheLongestUnitUnlessTheUnitsAreUnequal) {
  for (int units = 2; units <= 66; ++units) {
    for (const int steps : {32, 257, 9999}) {
      const auto aligned = AlignedSplits::of(units * (kStartingSteps + steps), 66, units, steps);
      EXPECT_TRUE(aligned.parts > 0 || 66 % units != 0);
      EXPECT_TRUE(aligned.parts == 0 || aligned.start_of(1) >= steps);
      EXPECT_LE(aligned.parts * units, 66);
    }
    EXPECT_EQ(AlignedSplits::of(9999 + 3 * units, 66, units, 9999).parts, 0);
  }
}

TEST(AlignedSplits, GiveEachSegmentAPartitionIfThereAreEnough) {
  constexpr int kSegment = 16;
  for (int units = 1; units <= 66; ++units) {
    for (int segments = 1; units * segments <= 66; ++segments) {
      const int steps = segments * kSegment;
      const auto aligned = AlignedSplits::in_segments(units * steps, 66, units, steps, kSegment);
      EXPECT_EQ(aligned.length, kSegment);
      EXPECT_GE(aligned.parts, segments);
      EXPECT_LE(aligned.parts * units, 66);
    }
  }
  EXPECT_EQ(AlignedSplits::in_segments(9999, 66, 30, 9000, kSegment).parts, 0);
}

TEST(StreamKSegments, CoverEachUnitAndShareNoSlot) {
  std::mt19937 random(1);
  const auto up_to = [&](int most) { return std::uniform_int_distribution(1, most)(random); };
  for (int trial = 0; trial < 800; ++trial) {
    std::vector<Range> units;
    for (int count = up_to(20), start = kStartingSteps; count > 0; --count) {
      units.push_back({start, start + up_to(trial % 2 == 0 ? 9 : 900)});
      start = units.back().end + kStartingSteps;
    }
    const bool is_fixed = trial % 4 < 2;
    const int partitions = up_to(40);
    const int missing = up_to(16) - 1;
    constexpr int kUnitSlots = 900 / 16 + 2;
    const int count = static_cast<int>(units.size());
    std::set<int> slots;
    for (int ordinal = 0; const Range unit : units) {
      std::vector<UnitPart> parts;
      for (int index = 0; index < partitions; ++index) {
        const StreamKPartition partition(units.back().end, partitions, index);
        if (!unit.meets(partition.steps())) continue;
        const UnitPart part = is_fixed
                                  ? partition.whole_segments(ordinal, unit, 16, missing, kUnitSlots)
                                  : partition.balanced_part(ordinal, unit);
        if (part.steps.begin < part.steps.end) parts.push_back(part);
      }
      expect_whole_unit(parts, unit.end - unit.begin, slots);
      ++ordinal;
    }
    const int room = is_fixed ? std::min(count, partitions) * kUnitSlots
                              : std::min(count, partitions) + partitions;
    ASSERT_TRUE(slots.empty() || *slots.rbegin() < room);
  }
}

}  // namespace
}  // namespace tileattn::device
