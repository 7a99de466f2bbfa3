// Appends keys and values to a KV cache, applying RoPE to the keys.
#include <cstring>

#include "cpu/backend.hpp"
#include "cpu/sequences.hpp"

// Appending is mostly copying, so one build serves every processor.
#define TILEATTN_ISA baseline
#include "cpu/simd/strided.hpp"

namespace tileattn::cpu {
namespace {

using baseline::Floats;
using baseline::Index;
using baseline::kLanes;

template <class Element, class Void>
Element* head_at(const Rows<Void>& tensor, Index batch, Index row, Index head) {
  return static_cast<Element*>(tensor.data) +
         (batch * tensor.batch_stride + row * tensor.row_stride + head * tensor.head_stride);
}

/// Writes the elements of a key that RoPE rotates, and no others.
template <class Element>
void apply_rope(const RotaryTables& rotary, Index position, const Element* from, Element* to) {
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

template <class Element>
void append_token(const AppendProblem& problem, Index request, Index row, Index position) {
  const KeyRun place = key_run(problem.requests.cache, request, position);
  for (Index head = 0; head < problem.kv_heads; ++head) {
    const auto* key = head_at<const Element>(problem.k, request, row, head);
    auto* cached_key = head_at<Element>(problem.k_cache, place.page, place.row, head);
    std::memcpy(cached_key, key, problem.dim * sizeof(Element));
    apply_rope(problem.rotary, position, key, cached_key);
    std::memcpy(head_at<Element>(problem.v_cache, place.page, place.row, head),
                head_at<const Element>(problem.v, request, row, head),
                problem.dim_v * sizeof(Element));
  }
}

template <class Element>
void append_as(const AppendProblem& problem) {
  const Requests& requests = problem.requests;
  const Index used = used_sequences(requests.batch, requests.cu_seqlens);
  for (Index request = 0; request < used; ++request) {
    const Index length = read_index(requests.cache.lengths, request);
    if (length <= 0) continue;
    const Span rows = token_rows(requests.cu_seqlens, request, used, requests.new_tokens);
    for (Index row = rows.begin; row < rows.end; ++row) {
      const Index position = length - (rows.end - row);
      if (position >= 0) append_token<Element>(problem, request, row, position);
    }
  }
}

}  // namespace

void append(const AppendProblem& problem) {
  const DefaultFloatingPointMode mode;
  baseline::with_element(problem.dtype,
                         [&]<class Element>(Element /*tag*/) { append_as<Element>(problem); });
}

}  // namespace tileattn::cpu
