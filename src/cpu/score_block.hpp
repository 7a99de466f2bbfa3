#pragma once

#include <cstdint>

#include "core/requests.hpp"

namespace tileattn::cpu {

/// The scores on which a mask or score function is evaluated, laid out as (keys, rows). The rows of
/// a sequence are numbered as in a Task: by query first, and by one of `heads` heads second.
struct ScoreBlock {
  std::int64_t batch;
  std::int64_t q_offset;
  std::int64_t first_head;
  std::int64_t heads;
  Span rows;  ///< not empty, and nor are the keys
  Span keys;
};

/// Which of a block's scores a mask keeps.
enum class Coverage { none, some, all };

}  // namespace tileattn::cpu
