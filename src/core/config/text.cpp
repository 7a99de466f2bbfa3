#include "core/config/text.hpp"

#include "core/config/fields.hpp"
#include "core/config/reader.hpp"
#include "core/describe.hpp"
#include "util/text.hpp"

namespace tileattn {
namespace {

std::string cpp_value(DType dtype) { return concat("tileattn::DType::", dtype); }
std::string cpp_value(int number) { return std::to_string(number); }
std::string cpp_value(bool flag) { return flag ? "true" : "false"; }

/// The four fields that every family begins with.
std::string opening_of(const auto& config) {
  std::string dtype(name_of(config.dtype));
  for (char& letter : dtype) {
    if (letter >= 'a' && letter <= 'z') letter -= 'a' - 'A';
  }
  return concat("(", dtype, ", ", config.d_head, ", ", config.B_r, ", ", config.B_c);
}

}  // namespace

std::string short_form(const AmpereConfig& config) {
  return concat(opening_of(config), ", ", config.n_warps, "): ", config.async_copy ? "async+" : "",
                config.eager_load_blocks ? "eager+" : "", config.swizzled ? "swizzled+" : "",
                "load_", config.Q_mma_load_K_tiles, "_", config.K_mma_load_K_tiles, "_",
                config.V_mma_load_K_tiles, "_tiles",
                config.mma_double_buffer_loads ? "+buffer" : "",
                config.optimized_softmax ? "+opt_softmax" : "");
}

std::string short_form(const HopperConfig& config) {
  return concat("hopper ", opening_of(config),
                "): ", config.q_in_registers ? "q_in_registers+" : "",
                config.pingpong ? "pingpong+" : "", config.overlap ? "overlap+" : "",
                config.cluster == 1 ? "" : concat("cluster_", config.cluster, "+"),
                config.persistent ? "persistent+" : "", config.stages, "_stages");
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

Config Config::parse(std::string_view text) {
  return read_config(ConfigText(text), "FP16 or BF16");
}

KernelChoice parse_kernel_choice(std::string_view text) {
  for (const Family family : kFamilies) {
    if (text == name_of(family)) return family;  // the usual spelling costs a call no parsing
  }
  const ConfigText choice(text);
  for (const Family family : kFamilies) {
    Words words(choice, choice.plain());
    if (words.accept(name_of(family)) && words.done()) return family;
  }
  return read_config(choice,
                     "the family 'ampere' or 'hopper', or a config that starts with FP16 or BF16");
}

}  // namespace tileattn
