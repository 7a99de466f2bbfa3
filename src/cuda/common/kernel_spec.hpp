// A kernel as a value, and the one cache of the kernels that are loaded.
#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include "cuda/common/function_source.hpp"
#include "device/shared/variant.hpp"
#include "runtime/kernel.hpp"
#include "tileattn/config.hpp"

namespace tileattn::cuda {

/// A class template in src/device/kernels. It must have static storage.
struct KernelTemplate {
  std::string_view name;  ///< its kernels' symbols begin with this, after "tileattn_"
  std::string_view header;

  /// As spelled within tileattn::device. A spec fills in $variant, $dtype and $config, which is
  /// its Config or else its element type followed by its tiles.
  std::string_view type;

  std::string_view tag = {};  ///< tells apart the symbols of templates of one name
};

/// Only name() and source() format text, and calls need those only to load a kernel.
struct KernelSpec {
  const KernelTemplate* kind = nullptr;
  std::optional<DType> dtype = std::nullopt;
  std::optional<Config> config = std::nullopt;
  std::array<int, 7> tiles = {};  ///< the fields of a config that is not public
  device::Variant variant = {};
  Programs programs = {};  ///< those that the variant names

  int threads = 0;
  int shared_bytes = 0;
  bool needs_l1 = false;  ///< it only streams, and the L1's size limits its loads in flight

  friend bool operator==(const KernelSpec&, const KernelSpec&) = default;
  [[nodiscard]] std::size_t hash() const;

  /// Spells out the config and the features, so that a profiler's list of kernels says what ran.
  [[nodiscard]] std::string name() const;
  [[nodiscard]] runtime::KernelSource source() const;

  /// Null unless it is in memory.
  [[nodiscard]] const runtime::Kernel* find(const runtime::Gpu& gpu) const;

  /// From memory, else the disk cache, else the compiler.
  [[nodiscard]] const runtime::Kernel& load(const runtime::Gpu& gpu) const;
};

/// What is on, as in "causal_packed_".
std::string words_of(const device::Variant& variant);

}  // namespace tileattn::cuda
