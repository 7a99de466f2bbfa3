#include "cuda/tools/trial_data.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <random>
#include <span>

#include "device/shared/element.hpp"

namespace tileattn::cuda {
namespace {

constexpr std::int64_t kPoolSize = 1'000'003;  // prime, so that no two rows nearby are alike
constexpr int kMostSets = 40;
constexpr int kCheckedRows = 24;
constexpr std::uint32_t kFp16Rebias = (127 - 15) << 23;

/// Rounds towards zero, and leaves out fp16's subnormals: any bits will do for an input.
std::uint16_t encode(float value, DType dtype) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  if (dtype == DType::bf16) return bits >> 16;
  if (std::abs(value) < 0x1p-14F) return 0;
  return (bits >> 16 & 0x8000) | ((bits & 0x7fffffff) - kFp16Rebias) >> 13;
}

/// fp16's NaN and infinity come out as huge numbers, which fail a comparison just as well.
float decode(std::uint32_t bits, DType dtype) {
  if (dtype == DType::bf16) return std::bit_cast<float>(bits << 16);
  return std::bit_cast<float>((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112F;
}

std::vector<std::uint16_t> normal_pool(DType dtype) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): trials must be repeatable
  std::normal_distribution<float> normal;
  std::vector<std::uint16_t> pool(kPoolSize);
  std::ranges::generate(pool, [&] { return encode(normal(random), dtype); });
  return pool;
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
      q_elements_(shape.batch * shape.seq_q * shape.heads * shape.dim),
      k_elements_(shape.batch * shape.seq_k * shape.kv_heads * shape.dim),
      sets_(sets_to_outgrow_l2(
          (q_elements_ + 2 * k_elements_) * device::bytes_of(device::element_of(shape_)), gpu)),
      pool_(normal_pool(shape.dtype)),
      inputs_(gpu, sets_ * (q_elements_ + 2 * k_elements_) *
                       device::bytes_of(device::element_of(shape_))),
      output_(gpu, q_elements_ * device::bytes_of(device::element_of(shape_))) {
  const auto pool = std::as_bytes(std::span(pool_));
  for (std::size_t offset = 0; offset < inputs_.size(); offset += pool.size()) {
    inputs_.upload(pool.first(std::min(pool.size(), inputs_.size() - offset)), offset);
  }

  const auto* next = reinterpret_cast<const std::uint16_t*>(inputs_.address());
  for (int set = 0; set < sets_; ++set, next += q_elements_ + 2 * k_elements_) {
    Problem& problem = problems_.emplace_back(shape);
    problem.q.data = next;
    problem.k.data = next + q_elements_;
    problem.v.data = next + q_elements_ + k_elements_;
    problem.out.data = reinterpret_cast<void*>(output_.address());
  }

  // From the first row to the last, with samples and heads moving at other paces.
  for (std::int64_t i = 0; i < kCheckedRows; ++i) {
    expected_.push_back(expected_row(i % shape.batch, i * (shape.seq_q - 1) / (kCheckedRows - 1),
                                     i * 7 % shape.heads));
  }
}

void TrialData::poison_output() { output_.fill(std::byte{0xff}); }

bool TrialData::output_is_right() const {
  double squared_error = 0;
  double squared_size = 0;
  std::vector<std::uint16_t> row(shape_.dim);
  for (const auto& [offset, values] : expected_) {
    output_.download(std::as_writable_bytes(std::span(row)),
                     offset * device::bytes_of(device::element_of(shape_)));
    for (std::size_t i = 0; i < row.size(); ++i) {
      squared_error += std::pow(decode(row[i], shape_.dtype) - values[i], 2);
      squared_size += values[i] * values[i];
    }
  }
  const double limit = shape_.dtype == DType::bf16 ? 1e-2 : 2e-3;
  return squared_error <= limit * limit * squared_size;
}

double TrialData::input(std::int64_t index) const {
  return decode(pool_[index % kPoolSize], shape_.dtype);
}

TrialData::Row TrialData::expected_row(std::int64_t batch, std::int64_t query,
                                       std::int64_t head) const {
  const std::int64_t q = offset_of(shape_.q, batch, query, head);
  const std::int64_t kv_head = head / (shape_.heads / shape_.kv_heads);
  const std::int64_t keys = shape_.seq_k - (shape_.causal ? shape_.seq_q - 1 - query : 0);
  Row row{q, std::vector<double>(shape_.dim)};
  double total = 0;
  for (std::int64_t key = 0; key < keys; ++key) {
    const std::int64_t k = q_elements_ + offset_of(shape_.k, batch, key, kv_head);
    double score = 0;
    for (std::int64_t i = 0; i < shape_.dim; ++i) score += input(q + i) * input(k + i);
    const double weight = std::exp(shape_.scale * score);  // normal inputs cannot overflow it
    total += weight;
    for (std::int64_t i = 0; i < shape_.dim; ++i) {
      row.values[i] += weight * input(k + k_elements_ + i);
    }
  }
  for (double& value : row.values) value = keys > 0 ? value / total : 0;
  return row;
}

}  // namespace tileattn::cuda
