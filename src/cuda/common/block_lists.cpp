#include "cuda/common/block_lists.hpp"

#include <algorithm>
#include <numeric>
#include <ranges>

#include "cuda/common/arguments.hpp"

namespace tileattn::cuda {
namespace {

using device::ceil_div;
using device::Divisor;
using std::int64_t;

constexpr KernelTemplate kClassifyForQueries{
    "classify_blocks", "common/classify_blocks.cuh",
    "ClassifyBlocks<BackwardConfig{$config}, $variant, false>", "of_queries_"};
constexpr KernelTemplate kClassifyForKeys{"classify_blocks", "common/classify_blocks.cuh",
                                          "ClassifyBlocks<BackwardConfig{$config}, $variant, true>",
                                          "of_keys_"};
constexpr KernelTemplate kList{"list_blocks", "common/list_blocks.cuh", "ListBlocks"};

/// Partial blocks mostly lie along a column or a diagonal. With this stagger, the fewest warps of a
/// thread block meet the same one.
int best_stagger(int parts, int rows_apart, int warps) {
  const auto spread = [&](int step) { return std::min(parts / std::gcd(step, parts), warps); };
  return std::ranges::max(std::views::iota(0, warps), {}, [&](int stagger) {
    const int of_diagonal = spread(rows_apart - stagger);
    return std::pair(std::min(spread(stagger), of_diagonal), of_diagonal);
  });
}

/// A grid of tiles by blocks for each sequence and head that the mask tells apart.
struct Grids {
  /// The `problem` has only the sequences and heads that get a grid.
  Grids(const ProblemShape& problem, const ListedTiles& listed)
      : shape(listed),
        variant(device::with_any_window({.batching = problem.features.batching,
                                         .paged = problem.features.paged,
                                         .left_padded = problem.features.left_padded,
                                         .mask_mod = true})),
        heads(static_cast<int>(problem.heads)),
        count(static_cast<int>(problem.batch_axis() * heads)) {
    const int64_t own = ceil_div<int64_t>(problem.seq_q, shape.B_r);
    const int64_t other = ceil_div<int64_t>(problem.seq_k, shape.B_c);
    // Packed rows have slots, and RowStats that end with their sequence begin up to a block early.
    tiles = static_cast<int>((shape.keeps_keys ? other : own) +
                             (problem.packed() ? problem.batch + 2 : 0));
    blocks = static_cast<int>((shape.keeps_keys ? own : other) + int{problem.packed()});
  }

  [[nodiscard]] int rows() const { return count * tiles; }
  [[nodiscard]] int64_t codes() const { return int64_t{rows()} * blocks; }

  /// It reads no elements, and looks at positions once a block, so its kernel depends on neither
  /// the dtype nor the other masks.
  [[nodiscard]] KernelSpec classifier(const Program* mask) const {
    return {.kind = shape.keeps_keys ? &kClassifyForKeys : &kClassifyForQueries,
            .tiles = {0, shape.B_r, shape.B_c, shape.warps()},
            .variant = variant,
            .programs = {.mask = mask},
            .threads = 32 * shape.warps(),
            .shared_bytes = (shape.warps() + 1) * static_cast<int>(sizeof(device::u32))};
  }

  /// Few tiles are each spread over more warps, so that all SMs have undecided blocks.
  void classify(const runtime::Kernel& kernel, device::ClassifyArguments arguments,
                const runtime::Stream& stream) const {
    const int warps = device::ClassifyArguments::kWarpsPerSm * stream.gpu().sm_count;
    const int parts = std::clamp(warps / rows(), ceil_div(blocks, 32), blocks);
    arguments.thread_blocks = ceil_div(rows() * parts, shape.warps());
    arguments.alignment = shape.alignment;
    arguments.codes.rows = rows();
    arguments.codes.blocks = blocks;
    arguments.tiles = Divisor(tiles);
    arguments.heads = Divisor(heads);
    arguments.parts = Divisor(parts);
    arguments.rows_apart = Divisor(std::max(rows() / shape.warps(), 1));
    arguments.stagger = best_stagger(parts, arguments.rows_apart.value(), shape.warps());
    kernel.launch(arguments.thread_blocks, &arguments, stream, {.is_dependent = true});
  }

  ListedTiles shape;
  device::Variant variant;
  int heads;
  int count;
  int tiles;
  int blocks;
};

/// There are enough for a band of some thousand keys in every tile. The attention kernel evaluates
/// the function on any further partial blocks, so memory stays linear in the length.
int64_t bitmap_slots(const Grids& grids, int64_t bitmap_bytes) {
  constexpr int64_t kTileBytes = 64 << 10;
  constexpr int64_t kLeastTileBytes = 8 << 10;
  constexpr int64_t kAmpleBytes = 64 << 20;
  const int64_t bytes =
      std::clamp(kAmpleBytes, grids.rows() * kLeastTileBytes, grids.rows() * kTileBytes);
  return std::min(bytes / bitmap_bytes, grids.codes());
}

/// mask[b, h, i, j], of a tensor that is yet to be named.
const Function& tensor_lookup() {
  static const auto* const lookup = [] {
    const Captured mask(ConstView::contiguous(nullptr, DType::boolean, {1, 1, 1, 1}));
    const auto index = [](Op op) { return Expression::apply(op); };
    return new Function(mask(index(Op::batch), index(Op::head), index(Op::query), index(Op::key)));
  }();
  return *lookup;
}

Function::Body lookup_of_mask(const Problem& problem) {
  const Strided& mask = problem.mask;
  Function::Body lookup = *tensor_lookup().body();
  lookup.arrays = {{mask.data,
                    DType::boolean,
                    {problem.batch, problem.heads, problem.seq_q, problem.seq_k},
                    {mask.batch_stride, mask.head_stride, mask.row_stride, mask.key_stride}}};
  return lookup;
}

}  // namespace

// Classifying a block takes about as long as attending to it, and a bitmap then saves a fifth of
// that. The kernel for the gradient of a bias reads no bitmaps. A function has other blocks than a
// tensor, which would show in a batch-invariant row's bits.
ProblemShape with_listed_mask(const ProblemShape& shape) {
  constexpr int64_t kFewestReaders = 8;
  constexpr int64_t kFewestTokens = 2048;
  const int64_t readers =
      (shape.masks_by_batch ? 1 : shape.batch) * (shape.masks_by_head ? 1 : shape.heads);
  if (shape.features.mask != device::Mask::per_score || shape.features.mask_mod ||
      !shape.has_small_mask || shape.features.sparse || shape.has_fp8_keys() ||
      shape.features.invariant || shape.wants_d_bias || shape.captured_entries > 0 ||
      readers < kFewestReaders || std::min(shape.seq_q, shape.seq_k) < kFewestTokens)
    return shape;
  ProblemShape listed = shape;
  listed.features.mask = device::Mask::none;
  listed.features.mask_mod = listed.has_mask_tensor = true;
  listed.programs.mask = tensor_lookup().body()->program;
  return listed.wants_lists() ? listed : shape;
}

void add_block_lists(Plan& plan, const ListedTiles& tiles) {
  const ProblemShape& shape = plan.shape;
  const bool by_batch = !shape.packed() && (shape.ragged() || shape.masks_by_batch);
  const bool by_head = shape.masks_by_head;
  ProblemShape told_apart = shape;
  if (!by_batch && !shape.packed()) told_apart.batch = 1;
  if (!by_head) told_apart.heads = 1;
  const Grids grids(told_apart, tiles);
  const int threads = 32 * tiles.warps();
  const int64_t bitmap_bytes = device::round_up(tiles.B_r * tiles.B_c / threads, 32) / 8 * threads;
  // A tensor's bitmaps are an eighth of its own size.
  const int64_t wanted = shape.has_mask_tensor ? grids.codes() : bitmap_slots(grids, bitmap_bytes);
  const int64_t slots = tiles.reads_bitmaps ? wanted : 0;

  constexpr int64_t kCodeBytes = sizeof(int);
  const int64_t codes_at = plan.take_workspace(grids.codes() * kCodeBytes);
  const int64_t entries_at =
      plan.take_workspace((grids.codes() + grids.rows()) * int64_t{sizeof(device::ListEntry)});
  const int64_t bitmaps_at =
      plan.take_workspace(slots > 0 ? (device::BlockCode::kPatterns + slots) * bitmap_bytes : 0);
  const int columns = tiles.counts_visits ? grids.count * grids.blocks : 0;
  const int64_t visits_at = plan.take_workspace(columns * kCodeBytes * (grids.tiles + 1));
  const auto lists_in = [=](const Call& call) {
    return device::BlockLists{.entries = call.workspace() + entries_at,
                              .bitmaps = call.workspace() + bitmaps_at,
                              .visits = call.workspace() + visits_at,
                              .batch_step = by_batch ? grids.heads : 0,
                              .head_step = int{by_head},
                              .tiles = grids.tiles,
                              .blocks = grids.blocks};
  };
  (tiles.keeps_keys ? plan.lists_of_keys : plan.lists_of_queries) = lists_in;

  const auto classify = [=](const runtime::Kernel& kernel, const Call& call) {
    device::ClassifyArguments arguments{};
    arguments.problem = call.arguments;
    arguments.codes.data = call.workspace() + codes_at;
    arguments.bitmaps = call.workspace() + bitmaps_at;
    arguments.slots = static_cast<int>(slots);
    arguments.slots_taken = call.counter;
    grids.classify(kernel, arguments, call.stream);
  };
  const auto list = [=, is_forward = !shape.is_backward](const runtime::Kernel& kernel,
                                                         const Call& call) {
    const device::ListArguments arguments{{call.workspace() + codes_at, grids.rows(), grids.blocks},
                                          lists_in(call),
                                          columns,
                                          call.counter,
                                          is_forward};
    kernel.launch(ceil_div(grids.rows() + columns, device::ListArguments::kThreads / 32),
                  &arguments, call.stream, {.is_dependent = true});
  };
  plan.launches.insert(plan.launches.begin(),
                       {{grids.classifier(shape.programs.mask), classify},
                        {{.kind = &kList, .threads = device::ListArguments::kThreads}, list}});
  plan.needs_counter = true;
}

device::FunctionArguments function_arguments(const Plan& plan, const Call& call) {
  device::FunctionArguments arguments{};
  if (plan.lists_of_queries) arguments.of_queries = plan.lists_of_queries(call);
  if (plan.lists_of_keys) arguments.of_keys = plan.lists_of_keys(call);
  const auto of_tensor =
      plan.shape.has_mask_tensor ? std::optional(lookup_of_mask(call.problem)) : std::nullopt;
  set_words(arguments, call.problem.score_mod, of_tensor ? &*of_tensor : call.problem.mask_mod);
  return arguments;
}

void classify_blocks(const ClassifyProblem& problem, const runtime::Stream& stream) {
  constexpr int kSize = BlockSize{}.queries;
  const Grids grids({.batch = problem.shape[0],
                     .seq_q = problem.seq_q,
                     .seq_k = problem.seq_k,
                     .heads = problem.shape[1]},
                    {kSize, kSize});
  Problem scores;
  scores.seq_q = problem.seq_q;
  scores.seq_k = problem.seq_k;
  scores.q_offset = problem.q_offset;
  device::ClassifyArguments arguments{};
  arguments.problem = forward_arguments(scores, {});
  arguments.keep = reinterpret_cast<char*>(problem.keep);
  arguments.full = reinterpret_cast<char*>(problem.full);
  device::FunctionArguments functions{};
  set_words(functions, nullptr, problem.mask_mod);
  const runtime::Kernel& kernel = grids.classifier(problem.mask_mod->program).load(stream.gpu());
  grids.classify(kernel.followed_by(std::as_bytes(std::span(&functions, 1))), arguments, stream);
}

}  // namespace tileattn::cuda
