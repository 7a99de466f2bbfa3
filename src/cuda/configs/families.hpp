// What tools ask of a config without knowing its family.
#pragma once

#include "core/problem.hpp"
#include "runtime/compiler.hpp"
#include "runtime/gpu.hpp"
#include "tileattn/config.hpp"

namespace tileattn::cuda {

/// A thread block's tile, and what the block takes up.
struct Footprint {
  int B_r;
  int B_c;
  int threads;
  int shared_bytes;
};

Footprint footprint_of(const Config& config);

/// The fastest family that the GPU runs.
Family best_family_for(const runtime::Gpu& gpu);

/// The same for tiles of this width.
Family best_family_for(const runtime::Gpu& gpu, int d_head);

/// The largest head dim that some kernel takes on the GPU.
int widest_head_on(const runtime::Gpu& gpu);

/// The rule that keeps the config off this GPU, or null.
const char* broken_rule_on(const runtime::Gpu& gpu, const Config& config);

/// Throws, with that rule, if there is one.
void require_runnable(const Config& config, const runtime::Gpu& gpu);

/// The kernel that a call with this config would run.
runtime::KernelSource source_for(const Problem& problem, const Config& config);

void launch_forward(const Problem& problem, const Config& config, const runtime::Gpu& gpu,
                    void* stream);

}  // namespace tileattn::cuda
