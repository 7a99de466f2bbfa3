// Which variant of a kernel a problem needs, and how that is spelled.
#pragma once

#include <string>

#include "core/problem.hpp"
#include "device/shared/variant.hpp"
#include "tileattn/config.hpp"

namespace tileattn::cuda {

device::Batching batching_of(const Problem& problem);
device::Bias bias_kind(const Problem& problem);
device::Mask mask_kind(const Problem& problem);

/// Whether the scale is applied before the softmax, and not by it.
bool scales_first(const Problem& problem);

/// Leaves out what makes no difference to this config's forward kernel, so that it is compiled
/// once.
device::Variant variant_for(const Problem& problem, const Config& config);
device::Variant variant_for(const Problem& problem, Family family, int d_head);

/// What is on, as in "causal_packed_".
std::string words_of(const device::Variant& variant);

std::string cpp_literal(const device::Variant& variant);

}  // namespace tileattn::cuda
