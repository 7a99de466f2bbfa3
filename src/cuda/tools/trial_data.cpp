#include "cuda/tools/trial_data.hpp"

#include <algorithm>
#include <cmath>
#include <random>
#include <span>

#include "cpu/backend.hpp"
#include "device/shared/element.hpp"

namespace tileattn::cuda {
namespace {

constexpr std::int64_t kOutputBytes = sizeof(std::uint16_t);

constexpr std::int64_t kPoolSize = 1'000'003;  // prime, so that no two rows nearby are alike
constexpr int kMostSets = 40;
constexpr int kCheckedRows = 24;

/// The CPU back end is the reference. The environment's settings for it play no part here.
const cpu::InstructionSet& cpu_kernels() { return *cpu::supported_instruction_sets().back(); }

std::vector<float> widened(std::span<const std::byte> elements, DType dtype) {
  std::vector<float> values(elements.size() / size_of(dtype));
  cpu_kernels().widen(elements.data(), std::ssize(values), dtype, values.data());
  return values;
}

std::vector<std::byte> narrowed(std::span<const float> values, DType dtype) {
  std::vector<std::byte> elements(values.size() * size_of(dtype));
  cpu_kernels().narrow(values.data(), std::ssize(values), dtype, elements.data(), 1);
  return elements;
}

/// Rounded to the dtype.
std::vector<float> normal_pool(DType dtype) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): trials must be repeatable
  std::normal_distribution<float> normal;
  std::vector<float> values(kPoolSize);
  std::ranges::generate(values, [&] { return normal(random); });
  return widened(narrowed(values, dtype), dtype);
}

int sets_to_outgrow_l2(std::int64_t set_bytes, const runtime::Gpu& gpu) {
  return static_cast<int>(
      std::min<std::int64_t>(device::ceil_div(3 * gpu.l2_bytes, set_bytes), kMostSets));
}

template <class Void>
std::int64_t offset_of(const Rows<Void>& rows, std::int64_t batch, std::int64_t row,
                       std::int64_t head) {
  return batch * rows.batch_stride + row * rows.row_stride + head * rows.head_stride;
}

}  // namespace

TrialData::TrialData(const Problem& shape, const runtime::Gpu& gpu)
    : shape_(shape),
      input_bytes_(size_of(shape.q_dtype())),
      q_elements_(shape.batch * shape.seq_q * shape.heads * shape.dim),
      k_elements_(shape.batch * shape.seq_k * shape.kv_heads * shape.dim),
      sets_(sets_to_outgrow_l2((q_elements_ + 2 * k_elements_) * input_bytes_, gpu)),
      pool_(normal_pool(shape.q_dtype())),
      inputs_(gpu, sets_ * (q_elements_ + 2 * k_elements_) * input_bytes_),
      output_(gpu, q_elements_ * kOutputBytes) {
  const std::vector<std::byte> elements = narrowed(pool_, shape.q_dtype());
  const std::span pool(elements);
  for (std::size_t offset = 0; offset < inputs_.size(); offset += pool.size()) {
    inputs_.upload(pool.first(std::min(pool.size(), inputs_.size() - offset)), offset);
  }

  const auto* next = reinterpret_cast<const std::byte*>(inputs_.address());
  for (int set = 0; set < sets_; ++set, next += (q_elements_ + 2 * k_elements_) * input_bytes_) {
    Problem& problem = problems_.emplace_back(shape);
    problem.q.data = next;
    problem.k.data = next + q_elements_ * input_bytes_;
    problem.v.data = next + (q_elements_ + k_elements_) * input_bytes_;
    problem.out.data = reinterpret_cast<void*>(output_.address());
  }

  // From the first row to the last, with batch indices and heads moving at other paces.
  for (std::int64_t i = 0; i < kCheckedRows; ++i) {
    expected_.push_back(expected_row(i % shape.batch, i * (shape.seq_q - 1) / (kCheckedRows - 1),
                                     i * 7 % shape.heads));
  }
}

void TrialData::poison_output() { output_.fill(std::byte{0xff}); }

bool TrialData::output_is_right() const {
  double squared_error = 0;
  double squared_size = 0;
  std::vector<std::byte> row(shape_.dim_v * kOutputBytes);
  for (const auto& [offset, values] : expected_) {
    output_.download(row, offset * kOutputBytes);
    const std::vector<float> found = widened(row, shape_.dtype);
    for (std::size_t i = 0; i < found.size(); ++i) {
      squared_error += std::pow(found[i] - values[i], 2);
      squared_size += values[i] * values[i];
    }
  }
  const double limit = shape_.q_dtype() == DType::e4m3 ? 4e-2
                       : shape_.dtype == DType::bf16   ? 1e-2
                                                       : 2e-3;
  return squared_error <= limit * limit * squared_size;
}

std::vector<float> TrialData::input_rows(std::int64_t first, std::int64_t rows,
                                         std::int64_t stride) const {
  std::vector<float> elements;
  elements.reserve(rows * shape_.dim);
  for (std::int64_t row = 0; row < rows; ++row) {
    for (std::int64_t i = 0; i < shape_.dim; ++i) {
      elements.push_back(pool_[(first + row * stride + i) % kPoolSize]);
    }
  }
  return elements;
}

TrialData::Row TrialData::expected_row(std::int64_t batch, std::int64_t query,
                                       std::int64_t head) const {
  const std::int64_t kv_head = head / (shape_.heads / shape_.kv_heads);
  const std::int64_t q_start = offset_of(shape_.q, batch, query, head);
  const std::int64_t k_start = q_elements_ + offset_of(shape_.k, batch, 0, kv_head);
  const std::int64_t hidden = shape_.causal ? shape_.seq_q - 1 - query : 0;
  const std::int64_t keys = std::max<std::int64_t>(shape_.seq_k - hidden, 0);
  const std::vector<float> q = input_rows(q_start, 1, 0);
  const std::vector<float> k = input_rows(k_start, keys, shape_.k.row_stride);
  const std::vector<float> v = input_rows(k_start + k_elements_, keys, shape_.v.row_stride);
  Row row{q_start, std::vector<float>(shape_.dim_v)};

  // The one query, with just the keys that it sees.
  Problem problem = shape_;
  problem.dtype = DType::fp32;
  problem.fp8 = device::Fp8::none;
  problem.device = Device::cpu();
  problem.batch = problem.seq_q = problem.heads = problem.kv_heads = 1;
  problem.seq_k = keys;
  problem.q = {.data = q.data()};
  problem.k = {.data = k.data(), .row_stride = shape_.dim};
  problem.v = {.data = v.data(), .row_stride = shape_.dim};
  problem.out = {.data = row.values.data()};
  cpu::attention(problem, cpu_kernels(), /*max_threads=*/1);
  return row;
}

}  // namespace tileattn::cuda
