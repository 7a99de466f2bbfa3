// Random mask and score functions in the GPU's kernels, against the CPU's interpreter, which is
// itself tested against brute force.
#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <future>
#include <numeric>

#include "random_expressions.hpp"
#include "runtime/memory.hpp"
#include "tileattn/tileattn.hpp"

namespace tileattn {
namespace {

/// Owns tensors on the CPU or on the GPU.
class Tensors {
 public:
  explicit Tensors(Device device) : device_(device) {}

  std::span<std::byte> copy_of(std::span<const std::byte> bytes) {
    if (device_ == Device::cpu()) return on_host_.emplace_back(bytes.begin(), bytes.end());
    runtime::DeviceBuffer& buffer = on_gpu_.emplace_back(runtime::gpu(0), bytes.size() + 1);
    buffer.upload(bytes);
    return {reinterpret_cast<std::byte*>(buffer.address()), bytes.size()};
  }

  std::span<std::byte> memory(std::size_t bytes) { return copy_of(std::vector<std::byte>(bytes)); }

  View empty(DType dtype, const Axes& shape) {
    return View::contiguous(memory(4 * entries(shape)).data(), dtype, shape, device_);
  }

  /// Multiples of 1/4, so that the scores are exact on either device.
  View random(test::RandomExpressions& random, const Axes& shape) {
    std::vector<std::uint16_t> elements(entries(shape));
    for (std::uint16_t& each : elements)
      each = std::bit_cast<std::uint32_t>(static_cast<float>(random.below(9) - 4) / 4) >> 16;
    return View::contiguous(copy_of(std::as_bytes(std::span(elements))).data(), DType::bf16, shape,
                            device_);
  }

  [[nodiscard]] std::vector<float> read(const ConstView& view) const {
    const std::size_t size = view.dtype == DType::fp32 ? 4 : view.dtype == DType::bf16 ? 2 : 1;
    std::vector<std::byte> bytes(entries(view.shape) * size);
    if (device_ == Device::cpu()) {
      std::memcpy(bytes.data(), view.data, bytes.size());
    } else {
      runtime::read_back(runtime::gpu(0), view.data, bytes);
    }
    // A boolean becomes 0 or a power of two.
    std::vector<float> values(entries(view.shape));
    for (std::size_t i = 0; i < values.size(); ++i)
      std::memcpy(reinterpret_cast<std::byte*>(&values[i] + 1) - size, &bytes[i * size], size);
    return values;
  }

 private:
  static std::size_t entries(const Axes& shape) {
    return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies{});
  }

  Device device_;
  std::deque<std::vector<std::byte>> on_host_;
  std::deque<runtime::DeviceBuffer> on_gpu_;
};

struct Outcome {
  std::vector<std::vector<float>> blocks;
  std::vector<std::vector<float>> results;  ///< the output, and then all gradients
};

Outcome train_step(unsigned seed, Device device) {
  Tensors tensors(device);
  const auto place = [&](ConstView view, std::span<const std::byte> bytes) {
    view.data =
        tensors.copy_of(bytes).data() + (static_cast<const std::byte*>(view.data) - bytes.data());
    view.device = device;
    return view;
  };
  test::RandomExpressions masks(seed, {.has_inexact_ops = false, .place = place});
  test::RandomExpressions scores(seed,
                                 {.reads_score = true, .has_extremes = false, .place = place});
  const Expression term = scores.draw(DType::fp32, 3);
  const Expression score = Expression::apply(Op::score);
  const Expression distance = Expression::apply(Op::position) - Expression::apply(Op::key);
  AttentionOptions options{.scale = 0.125, .deterministic = true};
  options.mask_mod = Function(masks.draw(DType::boolean, 4) ^ (distance < masks.below(200)));
  options.score_mod = Function(score + where(abs(term) < 30.3, term / 8, 0.0));

  const View keep = tensors.empty(DType::boolean, {2, 2, 2, 3});
  const View full = tensors.empty(DType::boolean, keep.shape);
  classify_blocks(options.mask_mod, keep, full, {.seq_q = 200, .seq_k = 300});

  const View q = tensors.random(masks, {2, 200, 2, 64});
  const View k = tensors.random(masks, {2, 300, 1, 64});
  const View v = tensors.random(masks, k.shape);
  const View out = tensors.empty(DType::bf16, q.shape);
  options.lse = tensors.empty(DType::fp32, {2, 2, 200});
  options.saved = tensors.memory(saved_bytes(q, v));
  options.workspace = tensors.memory(attention_workspace_bytes(q, k, v, options));
  attention(q, k, v, out, options);

  std::vector<std::optional<View>> d_captured;
  for (const ConstView& array : options.score_mod.arrays()) {
    d_captured.emplace_back();
    if (array.dtype == DType::fp32) d_captured.back() = tensors.empty(DType::fp32, array.shape);
  }
  const BackwardTensors backward{.q = q,
                                 .k = k,
                                 .v = v,
                                 .out = out,
                                 .lse = *options.lse,
                                 .d_out = tensors.random(masks, q.shape),
                                 .d_q = tensors.empty(DType::bf16, q.shape),
                                 .d_k = tensors.empty(DType::bf16, k.shape),
                                 .d_v = tensors.empty(DType::bf16, v.shape),
                                 .d_captured = d_captured};
  options.workspace = tensors.memory(backward_workspace_bytes(backward, options));
  attention_backward(backward, options);

  Outcome outcome{{tensors.read(keep), tensors.read(full)}, {}};
  for (const View& each : {out, backward.d_q, backward.d_k, backward.d_v})
    outcome.results.push_back(tensors.read(each));
  for (const std::optional<View>& each : d_captured) {
    if (each) outcome.results.push_back(tensors.read(*each));
  }
  return outcome;
}

/// A derivative may be infinite or NaN, as in PyTorch. It must then be so on both.
void expect_close(const std::vector<float>& found, const std::vector<float>& wanted) {
  constexpr double kCancelledTerms = 0.02;  // a constant's gradient is 0 but for their rounding
  double error = 0;
  double norm = 0;
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    if (!std::isfinite(wanted[i]) && !std::isfinite(found[i])) continue;
    error = std::hypot(error, found[i] - wanted[i]);
    norm = std::hypot(norm, wanted[i]);
  }
  EXPECT_LE(error, 0.01 * norm + kCancelledTerms);
}

TEST(FunctionsOnGpu, RandomExpressionsGiveWhatTheCpuGives) {
  if (runtime::gpu_count() == 0) GTEST_SKIP() << "no NVIDIA GPU";
  constexpr unsigned kSeeds = 8;
  std::vector<std::future<Outcome>> on_gpu;  // side by side, because each compiles its kernels
  on_gpu.reserve(kSeeds);
  for (unsigned seed = 0; seed < kSeeds; ++seed)
    on_gpu.push_back(std::async(std::launch::async, train_step, seed, Device::cuda()));
  for (unsigned seed = 0; seed < kSeeds; ++seed) {
    const Outcome wanted = train_step(seed, Device::cpu());
    const Outcome found = on_gpu[seed].get();
    EXPECT_EQ(found.blocks, wanted.blocks) << "seed " << seed;
    for (std::size_t n = 0; n < wanted.results.size(); ++n) {
      SCOPED_TRACE(testing::Message() << "seed " << seed << ", result " << n);
      expect_close(found.results[n], wanted.results[n]);
    }
  }
}

}  // namespace
}  // namespace tileattn
