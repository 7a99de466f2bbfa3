// Each family's config as a table, which drives its printing, its parsing and its Python binding.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <variant>

#include "tileattn/config.hpp"

namespace tileattn {

/// When the short form has a field's word.
enum class Printed { if_set, always, always_last };

template <class Fields>
struct Field {
  std::string_view name;
  std::variant<DType Fields::*, int Fields::*, bool Fields::*> member;

  /// Its word in the short form, in which each '#' stands for a value: this field's, then those of
  /// the fields after it. Empty if another field's word or the opening holds the value.
  std::string_view word = {};
  Printed printed = Printed::if_set;
  int if_absent = 0;  ///< what a short form without the word means
};

/// kFields is in the order of declaration. kOpening begins the short form, with the first fields.
template <class Fields>
struct FamilyTable;

template <>
struct FamilyTable<AmpereConfig> {
  using C = AmpereConfig;
  static constexpr std::string_view kName = "ampere";
  static constexpr std::string_view kTypeName = "Ampere";
  static constexpr std::string_view kOpening = "(#, #, #, #, #): ";
  static constexpr auto kFields = std::to_array<Field<C>>({
      {"dtype", &C::dtype},
      {"d_head", &C::d_head},
      {"B_r", &C::B_r},
      {"B_c", &C::B_c},
      {"n_warps", &C::n_warps},
      {"async_copy", &C::async_copy, "async"},
      {"eager_load_blocks", &C::eager_load_blocks, "eager"},
      {"swizzled", &C::swizzled, "swizzled"},
      {"Q_mma_load_K_tiles", &C::Q_mma_load_K_tiles, "load_#_#_#_tiles", Printed::always},
      {"K_mma_load_K_tiles", &C::K_mma_load_K_tiles},
      {"V_mma_load_K_tiles", &C::V_mma_load_K_tiles},
      {"mma_double_buffer_loads", &C::mma_double_buffer_loads, "buffer"},
      {"optimized_softmax", &C::optimized_softmax, "opt_softmax"},
  });
};

template <>
struct FamilyTable<HopperConfig> {
  using C = HopperConfig;
  static constexpr std::string_view kName = "hopper";
  static constexpr std::string_view kTypeName = "Hopper";
  static constexpr std::string_view kOpening = "hopper (#, #, #, #): ";
  static constexpr auto kFields = std::to_array<Field<C>>({
      {"dtype", &C::dtype},
      {"d_head", &C::d_head},
      {"B_r", &C::B_r},
      {"B_c", &C::B_c},
      {"stages", &C::stages, "#_stages", Printed::always_last, 2},
      {"q_in_registers", &C::q_in_registers, "q_in_registers"},
      {"pingpong", &C::pingpong, "pingpong"},
      {"overlap", &C::overlap, "overlap"},
      {"cluster", &C::cluster, "cluster_#", Printed::if_set, 1},
      {"persistent", &C::persistent, "persistent"},
  });
};

/// Text that names no family is of the first.
inline constexpr std::array kFamilies = {Family::ampere, Family::hopper};

/// Calls `f` with the family's default fields.
constexpr auto with_family(Family family, auto f) {
  return family == Family::ampere ? f(AmpereConfig{}) : f(HopperConfig{});
}

/// Calls `f` with the config's fields, whichever their family.
auto with_fields(const Config& config, auto f) {
  return with_family(config.family(), [&]<class F>(F) { return f(*config.get_if<F>()); });
}

template <class Fields>
constexpr const auto& table_of(const Fields& /*config*/) {
  return FamilyTable<Fields>::kFields;
}

constexpr std::string_view name_of(Family family) {
  return with_family(family, []<class F>(F) { return FamilyTable<F>::kName; });
}

/// How the names of the family's types begin.
constexpr std::string_view type_name_of(Family family) {
  return with_family(family, []<class F>(F) { return FamilyTable<F>::kTypeName; });
}

/// A C++ expression with this value.
std::string cpp_literal(const Config& config);

/// A family's name, or whatever Config::parse reads.
KernelChoice parse_kernel_choice(std::string_view text);

}  // namespace tileattn
