// The layouts are those of the ISA's sections on ldmatrix and on the fragments of mma.m16n8k16.
#include "probe.hpp"

namespace tileattn::conformance {
namespace {

struct Position {
  int row;
  int column;
};

u32 pair_of(u32 low, u32 high) { return low | high << 16; }

int group_of(int thread) { return thread % kLanes / 4; }
int place_in_group(int thread) { return thread % 4; }

// Shared memory holds 128 rows of eight elements, and each element is its own index. Every thread
// names one row, in no order.
constexpr Launch kLoadLaunch = {.threads = kTwoWarps, .shared_bytes = 128 * 16};

const std::string kFillRows = R"(
    for (u32 pair = thread; pair < 128 * 4; pair += kThreads) {
      ptx::store_shared(ptx::shared_memory() + 4 * pair, (2 * pair) | (2 * pair + 1) << 16);
    }
    ptx::sync_block();
    u32 matrices[4];
)";

const Probe<> kLoad("load_matrices", kLoadLaunch, kFillRows + R"(
    ptx::load_matrices(matrices, ptx::shared_memory() + 16 * in[thread]);
    for (int i = 0; i < 4; ++i) out[4 * thread + i] = matrices[i];
)");

const Probe<> kLoadTransposed("load_matrices_transposed", kLoadLaunch, kFillRows + R"(
    ptx::load_matrices_transposed(matrices, ptx::shared_memory() + 16 * in[thread]);
    for (int i = 0; i < 4; ++i) out[4 * thread + i] = matrices[i];
)");

/// `position` says which element of each 8x8 matrix a thread gets in each half of a register.
void expect_matrices(const Probe<>& probe, Position (*position)(int thread, int half)) {
  const Words named_rows =
      tabulate(kTwoWarps, [](int t) { return (6 * t * t + 37 * t + 11) % 128; });
  probe.expect(named_rows, tabulate(4 * kTwoWarps, [&](int i) {
                 const int thread = i / 4;
                 const int matrix = i % 4;
                 const auto element = [&](int half) {
                   const auto [row, column] = position(thread, half);
                   return 8 * named_rows[thread / kLanes * kLanes + 8 * matrix + row] + column;
                 };
                 return pair_of(element(0), element(1));
               }));
}

TEST(LoadMatrices, GivesEachGroupOfFourLanesARow) {
  expect_matrices(kLoad, [](int thread, int half) {
    return Position{.row = group_of(thread), .column = 2 * place_in_group(thread) + half};
  });
}

TEST(LoadMatrices, TransposedGivesEachGroupOfFourLanesAColumn) {
  expect_matrices(kLoadTransposed, [](int thread, int half) {
    return Position{.row = 2 * place_in_group(thread) + half, .column = group_of(thread)};
  });
}

// Where a thread's i-th element lies in A (16x16), in B (16x8), and in C (16x8).
Position position_in_a(int thread, int i) {
  const bool is_upper = i < 2 || i == 4 || i == 5;
  return {.row = group_of(thread) + (is_upper ? 0 : 8),
          .column = 2 * place_in_group(thread) + i % 2 + (i < 4 ? 0 : 8)};
}

Position position_in_b(int thread, int i) {
  return {.row = 2 * place_in_group(thread) + i % 2 + (i < 2 ? 0 : 8), .column = group_of(thread)};
}

Position position_in_c(int thread, int i) {
  return {.row = group_of(thread) + (i < 2 ? 0 : 8), .column = 2 * place_in_group(thread) + i % 2};
}

// With integers this small no sum rounds, so the order of summation, which the ISA leaves open,
// does not matter. No two rows or columns are alike, and C does not fit 16 bits.
int a_at(int warp, Position at) {
  return (3 * at.row * at.row + 7 * at.column + at.row * at.column + 5 * warp) % 23 - 11;
}

int b_at(int warp, Position at) {
  return (5 * at.row + 2 * at.column * at.column + 3 * at.row * at.column + warp) % 19 - 9;
}

int c_at(int warp, Position at) { return 70001 + 1000 * warp + 8 * at.row + at.column; }

/// For each thread: four registers of A, two of B, and four values of C as integers.
Words fragments(u32 (*encode)(int)) {
  Words words;
  for (int thread = 0; thread < kTwoWarps; ++thread) {
    const int warp = thread / kLanes;
    const auto a = [&](int i) { return encode(a_at(warp, position_in_a(thread, i))); };
    const auto b = [&](int i) { return encode(b_at(warp, position_in_b(thread, i))); };
    for (int i = 0; i < 8; i += 2) words.push_back(pair_of(a(i), a(i + 1)));
    for (int i = 0; i < 4; i += 2) words.push_back(pair_of(b(i), b(i + 1)));
    for (int i = 0; i < 4; ++i) words.push_back(c_at(warp, position_in_c(thread, i)));
  }
  return words;
}

std::vector<float> product_fragments() {
  return tabulate<float>(4 * kTwoWarps, [](int i) {
    const int thread = i / 4;
    const int warp = thread / kLanes;
    const Position at = position_in_c(thread, i % 4);
    int sum = c_at(warp, at);
    for (int k = 0; k < 16; ++k) sum += a_at(warp, {at.row, k}) * b_at(warp, {k, at.column});
    return sum;
  });
}

std::string mma_body(const std::string& element) {
  return "constexpr Element kElement = Element::" + element + R"(;
    const u32* words = in + 10 * thread;
    const u32 a[4] = {words[0], words[1], words[2], words[3]};
    float c[4];
    for (int i = 0; i < 4; ++i) c[i] = static_cast<float>(words[6 + i]);
    ptx::mma<kElement>(c, a, words[4], words[5]);
    for (int i = 0; i < 4; ++i) out[4 * thread + i] = c[i];
)";
}

const Probe<u32, float> kMmaFp16("mma_fp16", {.threads = kTwoWarps}, mma_body("fp16"));
const Probe<u32, float> kMmaBf16("mma_bf16", {.threads = kTwoWarps}, mma_body("bf16"));

TEST(Mma, AddsTheProductOfFp16Matrices) {
  kMmaFp16.expect(fragments(fp16_of), product_fragments());
}

TEST(Mma, AddsTheProductOfBf16Matrices) {
  kMmaBf16.expect(fragments(bf16_of), product_fragments());
}

// The rows are stored in reverse order.
const Probe<> kStoreMatrices("store_matrices", {.shared_bytes = kLanes * 16, .needs_hopper = true},
                             R"(
    const u32 matrices[4] = {in[thread], in[32 + thread], in[64 + thread], in[96 + thread]};
    ptx::store_matrices(ptx::shared_memory() + 16 * (31 - thread), matrices);
    ptx::sync_warp();
    ptx::store_global(out_bytes + 16 * thread, ptx::load_shared(ptx::shared_memory() + 16 * thread));
)");

TEST(StoreMatrices, GatherEachRowFromFourLanes) {
  if (!kStoreMatrices.fits_the_gpu()) GTEST_SKIP() << "needs a Hopper GPU";
  const Words in = distinct_words(4 * kLanes);
  kStoreMatrices.expect(in,
                        tabulate(4 * kLanes, [&](int i) { return in[(31 - i / 4) * 4 + i % 4]; }));
}

}  // namespace
}  // namespace tileattn::conformance
