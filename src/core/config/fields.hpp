// The fields of each config by name, for code that treats them all alike.
#pragma once

#include <array>
#include <string_view>
#include <variant>

#include "tileattn/config.hpp"

namespace tileattn {

template <class Fields>
struct Field {
  std::string_view name;
  std::variant<DType Fields::*, int Fields::*, bool Fields::*> member;
};

/// In the order of declaration.
inline constexpr std::array<Field<AmpereConfig>, 13> kAmpereFields{{
    {"dtype", &AmpereConfig::dtype},
    {"d_head", &AmpereConfig::d_head},
    {"B_r", &AmpereConfig::B_r},
    {"B_c", &AmpereConfig::B_c},
    {"n_warps", &AmpereConfig::n_warps},
    {"async_copy", &AmpereConfig::async_copy},
    {"eager_load_blocks", &AmpereConfig::eager_load_blocks},
    {"swizzled", &AmpereConfig::swizzled},
    {"Q_mma_load_K_tiles", &AmpereConfig::Q_mma_load_K_tiles},
    {"K_mma_load_K_tiles", &AmpereConfig::K_mma_load_K_tiles},
    {"V_mma_load_K_tiles", &AmpereConfig::V_mma_load_K_tiles},
    {"mma_double_buffer_loads", &AmpereConfig::mma_double_buffer_loads},
    {"optimized_softmax", &AmpereConfig::optimized_softmax},
}};

inline constexpr std::array<Field<HopperConfig>, 10> kHopperFields{{
    {"dtype", &HopperConfig::dtype},
    {"d_head", &HopperConfig::d_head},
    {"B_r", &HopperConfig::B_r},
    {"B_c", &HopperConfig::B_c},
    {"stages", &HopperConfig::stages},
    {"q_in_registers", &HopperConfig::q_in_registers},
    {"pingpong", &HopperConfig::pingpong},
    {"overlap", &HopperConfig::overlap},
    {"cluster", &HopperConfig::cluster},
    {"persistent", &HopperConfig::persistent},
}};

constexpr const auto& table_of(const AmpereConfig& /*config*/) { return kAmpereFields; }
constexpr const auto& table_of(const HopperConfig& /*config*/) { return kHopperFields; }

/// Calls `f` with the config's fields, whichever their family.
template <class F>
decltype(auto) with_fields(const Config& config, F f) {
  if (const auto* fields = config.get_if<AmpereConfig>()) return f(*fields);
  return f(*config.get_if<HopperConfig>());
}

inline constexpr std::array kFamilies = {Family::ampere, Family::hopper};

constexpr std::string_view name_of(Family family) {
  return family == Family::ampere ? "ampere" : "hopper";
}

/// How the names of the family's types begin.
constexpr std::string_view type_name_of(Family family) {
  return family == Family::ampere ? "Ampere" : "Hopper";
}

}  // namespace tileattn
