#pragma once

#include <string>
#include <string_view>
#include <variant>

#include "tileattn/ampere_config.hpp"
#include "tileattn/hopper_config.hpp"

namespace tileattn {

/// A family of GPU kernels.
enum class Family { ampere, hopper };

/// A valid config of one family.
class Config {
 public:
  /// Throws an Error that names the rule that an invalid config breaks.
  Config(const AmpereConfig& config);
  Config(const HopperConfig& config);

  /// Reads the short form that str() prints, a kernel's name as a profiler prints it, or a C++
  /// literal. Throws an Error that names what is wrong.
  static Config parse(std::string_view text);

  /// For example "(FP16, 128, 64, 64, 4): async+eager+swizzled+load_0_2_2_tiles+opt_softmax".
  [[nodiscard]] std::string str() const;

  [[nodiscard]] Family family() const { return static_cast<Family>(fields_.index()); }

  [[nodiscard]] DType dtype() const;
  [[nodiscard]] int d_head() const;

  /// The fields, if the config is of that family: `config.get_if<AmpereConfig>()`.
  template <class Fields>
  [[nodiscard]] const Fields* get_if() const {
    return std::get_if<Fields>(&fields_);
  }

  friend bool operator==(const Config&, const Config&) = default;

 private:
  std::variant<AmpereConfig, HopperConfig> fields_;  // in the order of Family
};

/// Which kernel to run: the library's choice, the best of one family, or exactly this one.
using KernelChoice = std::variant<std::monostate, Family, Config>;

}  // namespace tileattn
