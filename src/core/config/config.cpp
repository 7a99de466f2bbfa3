#include "tileattn/config.hpp"

#include "core/config/fields.hpp"
#include "core/config/text.hpp"
#include "device/shared/ampere_rules.hpp"
#include "device/shared/hopper_rules.hpp"
#include "util/text.hpp"

namespace tileattn {
namespace {

void require_unbroken(const auto& fields, const char* rule) {
  if (rule != nullptr) refuse("config ", short_form(fields), " is not valid: ", rule);
}

}  // namespace

Config::Config(const AmpereConfig& config) : fields_(config) {
  require_unbroken(config, device::ampere::broken_rule(config));
}

Config::Config(const HopperConfig& config) : fields_(config) {
  require_unbroken(config, device::hopper::broken_rule(config));
}

std::string Config::str() const {
  return with_fields(*this, [](const auto& fields) { return short_form(fields); });
}

DType Config::dtype() const {
  return with_fields(*this, [](const auto& fields) { return fields.dtype; });
}

int Config::d_head() const {
  return with_fields(*this, [](const auto& fields) { return fields.d_head; });
}

}  // namespace tileattn
