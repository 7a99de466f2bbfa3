#pragma once

#include <cstddef>
#include <cstdint>

#include "core/problem.hpp"
#include "device/shared/saved.hpp"

namespace tileattn {

/// Where the parts of device/shared/saved.hpp lie in memory: first the residuals, then the RowSums.
/// Both have their rows in the order of the LSE's.
struct SavedLayout {
  SavedLayout(DType dtype, std::int64_t dim_v, std::int64_t all_rows)
      : residual_bytes(dtype == DType::fp32
                           ? 0
                           : device::round_up<std::int64_t>(dim_v, device::kResidualColumns)),
        rows(all_rows) {}

  explicit SavedLayout(const Problem& problem)
      : SavedLayout(problem.dtype, problem.dim_v,
                    (problem.packed() ? 1 : problem.batch) * problem.heads * problem.seq_q) {}

  [[nodiscard]] std::size_t bytes() const {
    return rows * (residual_bytes + sizeof(device::RowSum));
  }

  std::int64_t residual_bytes;  ///< of a row
  std::int64_t rows;
};

/// Points the problem's `residuals` and `row_sums` into `memory`.
inline void adopt_saved(Problem& problem, void* memory) {
  const SavedLayout layout(problem);
  const auto rows_at = [&]<class T>(T* data, std::int64_t width) {
    const std::int64_t head = problem.seq_q * width;
    return Rows<T>{data, problem.packed() ? 0 : problem.heads * head, width, head};
  };
  auto* const bytes = static_cast<std::uint8_t*>(memory);
  problem.saves = true;
  problem.residuals = rows_at(bytes, layout.residual_bytes);
  problem.row_sums =
      rows_at(reinterpret_cast<device::RowSum*>(bytes + layout.rows * layout.residual_bytes), 1);
}

}  // namespace tileattn
