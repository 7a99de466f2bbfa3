// Checking and printing configs.
#include "tileattn/config.hpp"

#include "core/config/fields.hpp"
#include "core/describe.hpp"
#include "device/shared/ampere_rules.hpp"
#include "device/shared/hopper_rules.hpp"
#include "util/text.hpp"

namespace tileattn {
namespace {

std::string cpp_value(DType dtype) { return concat("tileattn::DType::", dtype); }
std::string cpp_value(int number) { return std::to_string(number); }
std::string cpp_value(bool flag) { return flag ? "true" : "false"; }

std::string short_value(int number) { return std::to_string(number); }
std::string short_value(DType dtype) {
  std::string name(name_of(dtype));
  for (char& letter : name) letter = std::toupper(letter, std::locale::classic());
  return name;
}

/// `pattern` with the values of the fields from `field` on in place of its '#'s.
template <class Fields>
std::string filled_in(std::string_view pattern, const Field<Fields>* field, const Fields& config) {
  const auto value = [&](auto member) { return short_value(config.*member); };
  std::string text;
  for (const char letter : pattern) {
    text += letter == '#' ? std::visit(value, (field++)->member) : std::string{letter};
  }
  return text;
}

/// The config need not be valid.
template <class Fields>
std::string short_form(const Fields& config) {
  std::string text = filled_in(FamilyTable<Fields>::kOpening, table_of(config).data(), config);
  std::string last;
  for (const Field<Fields>& field : table_of(config)) {
    const int value =
        std::visit([&](auto member) { return static_cast<int>(config.*member); }, field.member);
    if (field.word.empty() || (field.printed == Printed::if_set && value == field.if_absent)) {
      continue;
    }
    std::string& part = field.printed == Printed::always_last ? last : text;
    part += filled_in(field.word, &field, config) + '+';
  }
  text += last;
  text.pop_back();
  return text;
}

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

std::string cpp_literal(const Config& config) {
  std::string members;
  with_fields(config, [&](const auto& fields) {
    for (const auto& field : table_of(fields)) {
      const std::string value =
          std::visit([&](auto member) { return cpp_value(fields.*member); }, field.member);
      members += concat(members.empty() ? "." : ", .", field.name, " = ", value);
    }
  });
  return concat("tileattn::", type_name_of(config.family()), "Config{", members, "}");
}

}  // namespace tileattn
