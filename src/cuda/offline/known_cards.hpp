// Cards that can be compiled for and reasoned about without having one.
#pragma once

#include <span>
#include <string_view>

#include "runtime/card.hpp"

namespace tileattn::cuda {

/// A typical product of each supported architecture, oldest first.
std::span<const runtime::Card> known_cards();

/// By architecture ("sm_90a", "sm90", "9.0") or product ("H100", "rtx-4090", "NVIDIA A100"), in any
/// case. Throws, listing the known cards, if there is no such one.
const runtime::Card& known_card(std::string_view name);

}  // namespace tileattn::cuda
