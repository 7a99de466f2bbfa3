// Attention with mask and score functions on the CPU, against the float64 reference.

#include <gmock/gmock.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <random>
#include <utility>
#include <vector>

#include "cpu/mask_mod.hpp"
#include "cpu_random_features.hpp"
#include "cpu_training_step.hpp"
#include "tileattn/paged.hpp"

namespace tileattn::cpu::test {
namespace {

using Term = const Expression&;

double ripple(const Axes& index) {
  double phase = 0;
  for (const std::int64_t i : index) phase = phase * 1.3 + static_cast<double>(i + 1);
  return std::sin(phase);
}

/// Not linear in the score, and with a table that it reads twice.
auto learned_score_mod(Call& call) {
  const Captured gains(call.operand(DType::fp32, {3, call.spec.heads}, ripple));
  const Captured table(call.operand(call.spec.dtype, {9}, ripple));
  return [=](Term score, Term b, Term h, Term p, Term j) {
    return tanh(score * gains(b, h)) * 2 + table(p - j) * table(floor_divide(j, 40));
  };
}

/// It has hidden, full and partial blocks, which differ by sequence and head.
Expression patchy_mask_mod(Term b, Term h, Term p, Term j) {
  return ((floor_divide(p, 48) + floor_divide(j, 128) + b) % 3 == 0) |
         ((j < 128) & ((p + j * 2 + h) % 5 == 0) & (p < 48));
}

void check_both_passes(Step& step) {
  const reference::Result result = step.expected();
  const reference::Gradients gradients = step.expected_gradients(result);
  for (const InstructionSet* isa : tested_instruction_sets()) {
    SCOPED_TRACE(isa->name);
    step.forward(*isa);
    step.expect_results(*isa, result);
    step.backward(*isa);
    step.expect_gradients(*isa, gradients);
  }
}

void check_inference(const Call& call) {
  const reference::Result result = call.expected();
  for (const InstructionSet* isa : tested_instruction_sets()) {
    SCOPED_TRACE(isa->name);
    call.run(*isa, 2);
    call.expect_results(*isa, result);
  }
}

TEST(CpuFunctions, MatchTheReferenceWithRandomFeatures) {
  for (unsigned seed = 0; seed < 24; ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    std::mt19937 random(seed);
    const auto up_to = [&](int limit) { return 1 + static_cast<int>(random() % limit); };
    const bool is_decode = seed % 2 == 0;
    Step step({.dtype = std::array{DType::fp32, DType::fp16, DType::bf16}[seed % 3],
               .batch = up_to(2),
               .seq_q = is_decode ? up_to(2) : 9 + up_to(25),
               .seq_k = is_decode ? 100 + up_to(60) : 10 + up_to(25),
               .heads = 2,
               .kv_heads = up_to(2),
               .dim = 2 + up_to(16),
               .causal = up_to(3) == 1,
               .layout = {.gap = 1, .reversed = up_to(2) == 1},
               .seed = seed});
    add_random_features(step);
    if (step.options.bias)
      step.options.bias =
          step.operand(DType::fp32, {1, 2, step.spec.seq_q, step.spec.seq_k}, ripple);
    step.options.batch_invariant = up_to(4) == 1;
    if (seed % 8 < 6) step.options.score_mod = learned_score_mod(step);
    if (seed % 8 > 1) {
      step.options.mask_mod = [](Term b, Term h, Term p, Term j) {
        return (b + h + p * j) % 4 != 1;
      };
    }
    check_both_passes(step);
  }
}

TEST(CpuFunctions, MatchTheReferenceOverSeveralTasksAndTiles) {
  Step step({.dtype = DType::bf16, .seq_q = 100, .seq_k = 270, .heads = 2, .dim = 4});
  step.options.q_offset = 0;
  step.options.mask_mod = patchy_mask_mod;
  const Captured by_key(step.operand(DType::fp32, {270}, ripple));
  step.options.score_mod = [&](Term score, Term, Term, Term, Term j) { return score * by_key(j); };
  check_both_passes(step);
}

TEST(CpuFunctions, TakeABlockMaskThatCountsQueriesAndNotPositions) {
  Step step({.batch = 2, .seq_q = 21, .seq_k = 40, .heads = 2, .dim = 4});
  const auto blocks = [&](double above) {
    return step.operand(DType::boolean, {2, 1, 3, 3},
                        [=](const Axes& at) { return ripple(at) > above; });
  };
  const View keep = blocks(-0.5);
  const View full = blocks(0.5);
  step.options.mask = step.operand(DType::boolean, {2, 1, 21, 40}, [&](const Axes& at) {
    const Axes block{at[0], 0, at[2] / 8, at[3] / 16};
    return reference::load(keep, block) != 0 &&
           (reference::load(full, block) != 0 || (at[2] + 19 + at[3]) % 2 == 0);
  });
  const reference::Result expected = step.expected();
  step.options.mask.reset();
  step.options.block_mask.emplace(keep, full, BlockSize{8, 16},
                                  [](Term, Term, Term p, Term j) { return (p + j) % 2 == 0; });
  step.forward(fastest());
  step.expect_results(fastest(), expected);
}

TEST(CpuFunctions, LetHiddenKeysAndScoresBeNaN) {
  for (const std::int64_t queries : {2, 50}) {
    Step step({.dtype = DType::bf16, .seq_q = queries, .seq_k = 60, .dim = 4, .causal = true});
    // Causality hides key 59 from all but the last query, and the function hides it from that.
    step.options.mask_mod = [](Term, Term, Term p, Term j) {
      return (j % 7 != 0) & (j != p) & (p != 58);
    };
    for (Tensor* tensor : {&step.k, &step.v}) {
      tensor->fill([&](const Axes& at) {
        return at[1] % 7 == 0 || at[1] == 59 ? reference::kNaN : ripple(at);
      });
    }
    // The root and its derivatives are NaN or infinite from the diagonal on.
    const Captured gain(step.operand(DType::fp32, {1}, ripple));
    step.options.score_mod = [&](Term score, Term, Term, Term p, Term j) {
      return where(j % 5 == 0, -reference::kInfinity, score * gain(0) / sqrt(p - j));
    };
    check_both_passes(step);
  }
}

TEST(CpuFunctions, GiveTheScoreModABiasOfMinusInfinity) {
  Step step({.seq_q = 20, .seq_k = 9, .dim = 4});
  step.options.bias = step.operand(DType::fp32, {1, 1, 1, 9}, [](const Axes& at) {
    return at[3] % 2 == 0 ? -reference::kInfinity : 0;
  });
  step.options.score_mod = [](Term score, Term, Term, Term, Term) { return maximum(score, -1); };
  check_both_passes(step);
}

TEST(CpuFunctions, NeverReadTilesThatAreHidden) {
  constexpr std::size_t kTileBytes = 128 * 128 * sizeof(float);
  void* const memory =
      mmap(nullptr, 3 * kTileBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  ASSERT_NE(memory, MAP_FAILED);
  std::fill_n(static_cast<float*>(memory), 3 * kTileBytes / sizeof(float), 1.0F);
  ASSERT_EQ(mprotect(static_cast<std::byte*>(memory) + kTileBytes, kTileBytes, PROT_NONE), 0);

  Step step({.seq_q = 10, .seq_k = 384, .dim = 128});
  step.k.view().data = step.v.view().data = memory;
  const View keeps =
      step.operand(DType::boolean, {384}, [](const Axes& at) { return at[0] / 128 != 1; });
  for (const bool is_function : {false, true}) {
    step.options.mask = is_function ? std::nullopt : std::optional(keeps);
    if (is_function)
      step.options.mask_mod = [&](Term, Term, Term, Term j) { return Captured(keeps)(j); };
    step.forward(fastest());
    step.backward(fastest());
    EXPECT_THAT(step.out.values(), testing::Each(1));
    EXPECT_EQ(reference::load(step.d_v.view(), {0, 200, 0, 0}), 0);
  }
  munmap(memory, 3 * kTileBytes);
}

TEST(CpuFunctions, CountWithinEachPackedSequence) {
  const Offsets queries{0, 2, 2, 22};
  const Offsets keys{1, 31, 35, 60};
  Step step({.seq_q = 23, .seq_k = 61, .heads = 2, .dim = 4});
  const auto score_mod = learned_score_mod(step);
  step.options.score_mod = score_mod;
  step.options.mask_mod = patchy_mask_mod;
  const auto offsets = [](const Offsets& at) {
    return ConstView::contiguous(at.data(), DType::int64, {4});
  };
  step.packing = {offsets(queries), offsets(keys)};
  step.forward(fastest());
  step.backward(fastest());

  // The same as one dense call, whose functions look up each token's sequence.
  const auto sequence_of = [&](const Offsets& starts, std::int64_t size) {
    return Captured(step.operand(DType::int32, {size}, [&](const Axes& at) {
      return std::ranges::upper_bound(starts, at[0]) - starts.begin() - 1;
    }));
  };
  const Expression h = Expression::apply(Op::head);
  const Expression row = Expression::apply(Op::query);
  const Expression column = Expression::apply(Op::key);
  const Expression b = sequence_of(queries, 23)(row);
  const Captured first_query(offsets(queries));
  const Captured first_key(offsets(keys));
  const Expression j = column - first_key(b);
  const Expression p = row - first_query(b + 1) + first_key(b + 1) - first_key(b);
  const Function packed_score_mod = step.options.score_mod;
  step.options.score_mod = Function(score_mod(Expression::apply(Op::score), b, h, p, j));
  step.options.mask_mod =
      Function((b < 3) & (b == sequence_of(keys, 61)(column)) & patchy_mask_mod(b, h, p, j));
  const reference::Result result = step.expected();
  reference::Gradients gradients = step.expected_gradients(result);
  const auto dense_arrays = step.options.score_mod.arrays();
  for (const auto dense = std::exchange(gradients.captured, {});
       const ConstView& array : packed_score_mod.arrays()) {
    gradients.captured.push_back(
        dense[std::ranges::find(dense_arrays, array.data, &ConstView::data) -
              dense_arrays.begin()]);
  }
  step.expect_results(fastest(), result);
  step.expect_gradients(fastest(), gradients);
}

TEST(CpuFunctions, CountWithinEachRequestOfAPagedCache) {
  Call call({.batch = 2, .seq_q = 3, .seq_k = 144, .heads = 2, .dim = 4, .causal = true});
  call.options.score_mod = learned_score_mod(call);
  call.options.mask_mod = patchy_mask_mod;
  const std::array<std::int64_t, 2> lengths{140, 37};
  const Paging paging{.seqlens_k = ConstView::contiguous(lengths.data(), DType::int64, {2}),
                      .page_table = call.operand(DType::int32, {2, 9},
                                                 [](const Axes& at) { return at[0] * 9 + at[1]; })};
  const auto pages = [](const Tensor& cache) {
    return ConstView::contiguous(cache.view().data, DType::fp32, {18, 16, 1, 4});
  };
  call.options.lse = call.lse.view();
  attention_paged(call.q.view(), pages(call.k), pages(call.v), call.out.view(), paging,
                  call.options);

  call.options.q_offset =
      call.operand(DType::int32, {2}, [&](const Axes& at) { return lengths[at[0]] - 3; });
  call.expect_results(fastest(), call.expected());
}

TEST(CpuFunctions, MergeKvSplitsOfWhichOneIsHidden) {
  Call call({.dtype = DType::bf16, .seq_k = 3100, .dim = 2});
  call.options.score_mod = learned_score_mod(call);
  call.options.mask_mod = [](Term, Term, Term p, Term j) { return (j < 30) | (p - j < 150); };
  check_inference(call);
}

TEST(CpuFunctions, GetScoresWithTheScalesOfE4m3) {
  Call call({.dtype = DType::bf16, .seq_q = 12, .seq_k = 50, .dim = 16, .fp8 = device::Fp8::qkv});
  call.q_scale.number = 0.5F;
  call.k_scale.number = 3;
  call.options.score_mod = learned_score_mod(call);
  call.options.mask_mod = patchy_mask_mod;
  check_inference(call);
}

TEST(CpuFunctions, GiveARowTheSameBitsInADecodeIfBatchInvariant) {
  Call call({.dtype = DType::bf16, .seq_q = 60, .seq_k = 300, .dim = 8, .causal = true});
  call.options.score_mod = learned_score_mod(call);
  call.options.mask_mod = [](Term, Term, Term p, Term j) {
    return (p - j < 140) | (j % 50 == p % 50);
  };
  call.options.batch_invariant = true;
  for (const InstructionSet* isa : tested_instruction_sets()) {
    call.run(*isa);
    const std::vector<std::byte> prefill = call.out.bytes();
    Problem decode = call.problem();
    decode.seq_q = 1;
    decode.q_offset = 240;
    reference::store(call.out.view(), {0, 0, 0, 0}, reference::kNaN);
    attention(decode, *isa, 1);
    EXPECT_EQ(call.out.bytes(), prefill) << isa->name;
  }
}

TEST(CpuFunctions, GiveTheSameBitsOnAnyNumberOfThreads) {
  Step step({.batch = 2, .seq_q = 210, .seq_k = 260, .heads = 4, .kv_heads = 2, .dim = 8});
  const Captured table(step.operand(DType::fp32, {300}, ripple));
  step.options.score_mod = [&](Term score, Term, Term, Term p, Term j) {
    return score * table(p - j);
  };
  step.options.mask_mod = patchy_mask_mod;
  const auto bits_with = [&](int threads) {
    step.forward(fastest(), threads);
    step.backward(fastest(), threads);
    return std::array{step.out.bytes(), step.d_q.bytes(), step.d_k.bytes(),
                      step.d_captured[0]->bytes()};
  };
  const auto alone = bits_with(1);
  for (const int threads : {2, 7})
    EXPECT_TRUE(bits_with(threads) == alone) << threads << " threads";
}

TEST(CpuFunctions, ZeroTheCapturedGradientsOfProblemsWithoutScores) {
  for (const Spec& spec : {Spec{.seq_q = 0}, Spec{.seq_k = 0}, Spec{.batch = 0}}) {
    Step step(spec);
    step.options.score_mod = learned_score_mod(step);
    step.forward(fastest());
    step.backward(fastest());
    EXPECT_THAT(step.d_captured.at(0)->values(), testing::ElementsAre(0, 0, 0));
    EXPECT_THAT(step.d_captured.at(1)->values(), testing::Each(0));
  }
}

TEST(CpuFunctions, SumOnlyTheCapturedGradientsThatAreWanted) {
  Step step({.seq_q = 5, .seq_k = 7, .dim = 4});
  step.options.score_mod = learned_score_mod(step);
  step.forward(fastest());
  BackwardTensors tensors = step.fresh_tensors();
  const std::array<std::optional<View>, 2> wanted{std::nullopt, tensors.d_captured[1]};
  tensors.d_captured = wanted;
  step.d_captured[0].reset();
  attention_backward(tensors, step.options);
  step.expect_gradients(fastest(), step.expected_gradients(step.expected()));
}

TEST(CpuFunctions, HaveIntervalsThatDecideTheUsualMasks) {
  Call call({});
  const Captured document(
      call.operand(DType::int32, {1024}, [](const Axes& at) { return at[0] / 300; }));
  const auto bound = [](const Function& mask_mod, std::int64_t query, std::int64_t key) {
    return MaskMod(mask_mod.body()).bound({0, 0, 0, 1, {query, query + 128}, {key, key + 128}});
  };
  const Function causal_documents = [&](Term, Term, Term p, Term j) {
    return (document(p) == document(j)) & (j <= p);
  };
  const Function window = [](Term, Term, Term p, Term j) { return pow(p - j, 2) < 300 * 300; };
  for (const Function& mask_mod : {causal_documents, window}) {
    EXPECT_EQ(bound(mask_mod, 128, 0), Coverage::all);
    EXPECT_EQ(bound(mask_mod, 256, 0), Coverage::some);
    EXPECT_EQ(bound(mask_mod, 512, 0), Coverage::none);
  }
}

TEST(CpuFunctions, ClassifyBlocksExactly) {
  // The diagonals touch only the corners of some blocks, and are written so that intervals are
  // loose.
  const Function mask_mod = [](Term b, Term h, Term p, Term j) {
    const Expression is_on_diagonal = (p - j + j - j == 132) | (p + p - p - j == -122);
    return where(b == 0, is_on_diagonal, where(h == 0, ~is_on_diagonal, j <= p));
  };
  constexpr std::int64_t kQueries = 131, kKeys = 258, kOffset = 5;
  const Axes shape{2, 2, 2, 3};
  std::vector<double> any(24, 0);
  std::vector<double> all(24, 1);
  for (std::int64_t n = 0; n < 4 * kQueries; ++n) {
    const std::int64_t i = n % kQueries;
    const std::int64_t b_h = n / kQueries;
    for (std::int64_t j = 0; j < kKeys; ++j) {
      const std::int64_t distance = i + kOffset - j;
      const bool is_on_diagonal = distance == 132 || distance == -122;
      const bool keeps = b_h < 2 ? is_on_diagonal : b_h == 2 ? !is_on_diagonal : distance >= 0;
      (keeps ? any : all)[(b_h * 2 + i / 128) * 3 + j / 128] = keeps ? 1 : 0;
    }
  }
  const Tensor keep(DType::boolean, shape, {});
  const Tensor full(DType::boolean, shape, {});
  tileattn::classify_blocks(mask_mod, keep.view(), full.view(), {kQueries, kKeys, kOffset});
  EXPECT_EQ(keep.values(), any);
  EXPECT_EQ(full.values(), all);
}

}  // namespace
}  // namespace tileattn::cpu::test
