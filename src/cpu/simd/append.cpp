// Appends keys and values to a KV cache, applying RoPE to the keys and quantising for e4m3.
#include <cstring>
#include <vector>

#include "cpu/backend.hpp"
#include "cpu/sequences.hpp"

// Appending is mostly copying, so one build serves every processor.
#define TILEATTN_ISA baseline
#include "cpu/simd/strided.hpp"

namespace tileattn::cpu {
namespace {

using baseline::E4m3;
using baseline::Floats;
using baseline::Fp32;
using baseline::Index;
using baseline::kLanes;

template <class Element, class Void>
Element* head_at(const Rows<Void>& tensor, Index batch, Index row, Index head) {
  return static_cast<Element*>(tensor.data) +
         (batch * tensor.batch_stride + row * tensor.row_stride + head * tensor.head_stride);
}

/// Writes the elements of a key that RoPE rotates, and no others.
template <class From, class To>
void rotate(const RotaryTables& rotary, Index position, const From* from, To* to) {
  const Index stride = rotary.interleaved ? 2 : 1;
  const Index to_partner = rotary.interleaved ? 1 : rotary.pairs;
  for (Index pair = 0; pair < rotary.pairs; pair += kLanes) {
    const Index left = rotary.pairs - pair;
    const auto angles = [&](const Strided& table) {
      return baseline::load_along_keys(table, position * table.row_stride, pair, left);
    };
    const Floats cos = angles(rotary.cos);
    const Floats sin = angles(rotary.sin);
    const Index first = pair * stride;
    const Floats x = baseline::gather(from + first, stride, left);
    const Floats y = baseline::gather(from + first + to_partner, stride, left);
    baseline::scatter(x * cos - y * sin, to + first, stride, left);
    baseline::scatter(y * cos + x * sin, to + first + to_partner, stride, left);
  }
}

/// Divides by the scale. Zero stays zero even if the scale is, and a scale of -0 turns no sign.
template <class From>
void quantise(const From* from, E4m3* to, Index count, float scale) {
  for (Index i = 0; i < count; i += kLanes) {
    const Floats values = baseline::load(from + i, count - i);
    baseline::store(values == 0 ? values : values / __builtin_fabsf(scale), to + i, count - i);
  }
}

struct NewToken {
  template <class Element>
  [[nodiscard]] const Element* in(const Rows<const void>& tensor, Index head) const {
    return head_at<const Element>(tensor, request, row, head);
  }

  template <class Element>
  [[nodiscard]] Element* in_cache(const Rows<void>& cache, Index head) const {
    return head_at<Element>(cache, page, row_in_page, head);
  }

  Index request;
  Index row;       ///< in k and v
  Index position;  ///< for RoPE
  Index page;
  Index row_in_page;
};

/// Calls `visit` with each token that has a place in the cache.
template <class Visit>
void for_each_token(const AppendProblem& problem, Visit visit) {
  const Requests& requests = problem.requests;
  if (problem.slots) {
    const Index page_size = requests.cache.page_size;
    for (Index row = 0; row < requests.new_tokens; ++row) {
      const Index slot = read_index(problem.slots, row);
      if (slot >= 0) visit(NewToken{0, row, 0, slot / page_size, slot % page_size});
    }
    return;
  }
  if (const Strided& positions = problem.positions) {
    for (Index sequence = 0; sequence < requests.batch; ++sequence) {
      for (Index row = 0; row < requests.new_tokens; ++row) {
        const Index position = read_index(positions, sequence, row * positions.key_stride);
        visit(NewToken{sequence, row, position, sequence, row});
      }
    }
    return;
  }
  const Index used = used_sequences(requests.batch, requests.cu_seqlens);
  for (Index request = 0; request < used; ++request) {
    const Index length = read_index(requests.cache.lengths, request);
    if (length <= 0) continue;
    const Span rows = token_rows(requests.cu_seqlens, request, used, requests.new_tokens);
    for (Index row = rows.begin; row < rows.end; ++row) {
      const Index position = length - (rows.end - row);
      if (position < 0) continue;
      const KeyRun place = key_run(requests.cache, request, position);
      visit(NewToken{request, row, position, place.page, place.row});
    }
  }
}

template <class Element>
void copy_tokens(const AppendProblem& problem) {
  for_each_token(problem, [&](const NewToken& token) {
    for (Index head = 0; head < problem.kv_heads; ++head) {
      const auto* key = token.in<Element>(problem.k, head);
      auto* cached_key = token.in_cache<Element>(problem.k_cache, head);
      std::memcpy(cached_key, key, problem.dim * sizeof(Element));
      rotate(problem.rotary, token.position, key, cached_key);
      std::memcpy(token.in_cache<Element>(problem.v_cache, head),
                  token.in<Element>(problem.v, head), problem.dim_v * sizeof(Element));
    }
  });
}

template <class Element>
void quantise_tokens(const AppendProblem& problem) {
  const Index rotary_dim = 2 * problem.rotary.pairs;
  std::vector<Fp32> rotated(rotary_dim);  // so that a key is rounded only once
  for_each_token(problem, [&](const NewToken& token) {
    for (Index head = 0; head < problem.kv_heads; ++head) {
      const auto* key = token.in<Element>(problem.k, head);
      auto* cached_key = token.in_cache<E4m3>(problem.k_cache, head);
      const float k_scale = read_scale(problem.k_scale, token.request, head);
      rotate(problem.rotary, token.position, key, rotated.data());
      quantise(rotated.data(), cached_key, rotary_dim, k_scale);
      quantise(key + rotary_dim, cached_key + rotary_dim, problem.dim - rotary_dim, k_scale);
      quantise(token.in<Element>(problem.v, head), token.in_cache<E4m3>(problem.v_cache, head),
               problem.dim_v, read_scale(problem.v_scale, token.request, head));
    }
  });
}

}  // namespace

void append(const AppendProblem& problem) {
  const DefaultFloatingPointMode mode;
  if (problem.dtype == DType::e4m3) return copy_tokens<E4m3>(problem);
  baseline::with_element(problem.dtype, [&]<class Element>(Element /*tag*/) {
    if (problem.cache_dtype == DType::e4m3) return quantise_tokens<Element>(problem);
    copy_tokens<Element>(problem);
  });
}

}  // namespace tileattn::cpu
