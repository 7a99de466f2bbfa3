#pragma once

#include <functional>
#include <memory>

#include "runtime/gpu.hpp"

namespace tileattn::runtime {

/// GPU work that is recorded once and replayed, so that its time is free of the host's.
class Graph {
 public:
  /// Records what `queue_work` launches on the stream that it is given.
  Graph(const Gpu& gpu, const std::function<void(void* stream)>& queue_work);
  Graph(Graph&&) noexcept;
  ~Graph();

  /// Replays it that often, waits, and returns the GPU's time for one replay.
  [[nodiscard]] double seconds(int replays) const;

 private:
  struct Handles;
  std::unique_ptr<Handles> handles_;
};

}  // namespace tileattn::runtime
