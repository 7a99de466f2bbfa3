// All that can be known of a kernel without running it.
#pragma once

#include "cuda/offline/cost.hpp"
#include "cuda/offline/occupancy.hpp"
#include "runtime/compiler.hpp"
#include "tileattn/config.hpp"
#include "tileattn/shape.hpp"

namespace tileattn::cuda {

struct Inspection {
  runtime::KernelSource source;
  runtime::Cubin cubin;
  runtime::Resources resources;
  Cost cost;
  Occupancy occupancy;
};

/// Compiles the kernel, through the cache. The GPU need not be present, nor have room for it.
/// Throws if the config is not for that shape's dtype and head dim.
Inspection inspect(const Config& config, const Shape& shape, const runtime::Gpu& gpu);

}  // namespace tileattn::cuda
