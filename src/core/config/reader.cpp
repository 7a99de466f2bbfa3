#include "core/config/reader.hpp"

#include <algorithm>
#include <optional>
#include <vector>

#include "core/config/fields.hpp"
#include "util/ascii.hpp"
#include "util/text.hpp"

namespace tileattn {
namespace {

constexpr auto kNowhere = std::string_view::npos;

/// The short form names only what is on, and a demangler leaves out trailing zeros.
template <class Fields>
Fields all_zero() {
  Fields config;
  for (const auto& field : table_of(config)) {
    std::visit([&](auto member) { config.*member = {}; }, field.member);
  }
  return config;
}

void read_rest(Words& words, HopperConfig& config) {
  config.stages = HopperConfig{}.stages;
  config.cluster = HopperConfig{}.cluster;
  for (bool has_stages = false; !words.done();) {
    if (words.accept("q_in_registers")) {
      config.q_in_registers = true;
    } else if (words.accept("pingpong")) {
      config.pingpong = true;
    } else if (words.accept("overlap")) {
      config.overlap = true;
    } else if (words.accept("persistent")) {
      config.persistent = true;
    } else if (words.accept("cluster")) {
      config.cluster = words.number("cluster");
    } else if (!has_stages && words.is_number()) {
      has_stages = true;
      config.stages = words.number("stages");
      words.accept("stages");
    } else {
      words.expected("q_in_registers, pingpong, overlap, cluster_N, persistent or one N_stages");
    }
  }
}

void read_rest(Words& words, AmpereConfig& config) {
  config.n_warps = words.number("n_warps");
  bool has_counts = false;
  while (!words.done()) {
    if (words.accept("async")) {
      config.async_copy = true;
    } else if (words.accept("eager")) {
      config.eager_load_blocks = true;
    } else if (words.accept("swizzled")) {
      config.swizzled = true;
    } else if (words.accept("buffer")) {
      config.mma_double_buffer_loads = true;
    } else if (words.accept("opt_softmax")) {
      config.optimized_softmax = true;
    } else if (!has_counts && words.accept("load")) {
      has_counts = true;
      config.Q_mma_load_K_tiles = words.number("Q_mma_load_K_tiles");
      config.K_mma_load_K_tiles = words.number("K_mma_load_K_tiles");
      config.V_mma_load_K_tiles = words.number("V_mma_load_K_tiles");
      words.accept("tiles");
    } else {
      words.expected("async, eager, swizzled, buffer, opt_softmax or one load_Q_K_V_tiles");
    }
  }
}

template <class Fields>
Config read_short_form(Words& words, DType dtype) {
  auto config = all_zero<Fields>();
  config.dtype = dtype;
  config.d_head = words.number("d_head");
  config.B_r = words.number("B_r");
  config.B_c = words.number("B_c");
  read_rest(words, config);
  return config;
}

/// `rest` follows the prefix that all the family's kernels' names have.
template <class Fields>
Config read_kernel_name(const ConfigText& text, std::string_view rest) {
  const auto name = rest.substr(0, rest.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_"));
  // What is left of a shortened name could pass for another config.
  const bool has_last_number = name.find("_tiles") != kNowhere || name.ends_with("_stages");
  if (rest.substr(name.size()).starts_with("..") || !has_last_number) {
    text.reject("the kernel's name is cut short, so widen the profiler's column");
  }
  // The words before the dtype say which features the kernel has.
  const auto dtype = std::min(name.find("fp16"), name.find("bf16"));
  Words words(text, dtype == kNowhere ? name : name.substr(dtype));
  return read_short_form<Fields>(words, words.dtype());
}

void read_value(Words& words, std::string_view field, int& value) {
  words.accept("(int)");
  value = words.number(field);
}

void read_value(Words& words, std::string_view field, bool& value) {
  words.accept("(bool)");
  value = words.flag(field);
}

void read_value(Words& words, std::string_view /*field*/, DType& value) {
  words.accept("tileattn::");
  words.accept("dtype::");
  if (words.accept("0")) {
    value = DType::fp16;
  } else {
    value = words.accept("1") ? DType::bf16 : words.dtype();
  }
}

std::size_t index_of_field(const ConfigText& text, const auto& table, std::string_view designator) {
  std::string name(designator);
  std::erase_if(name, [](char letter) { return letter == ' ' || letter == '.'; });
  for (std::size_t index = 0; index < table.size(); ++index) {
    if (lower_case(table[index].name) == name) return index;
  }
  text.reject(concat("there is no field '", name, "'"));
}

/// Values between commas, in order or by name. Those left out keep their value in `config`.
template <class Fields>
Config read_members(const ConfigText& text, std::string_view members, Fields config) {
  const auto& table = table_of(config);
  std::vector<bool> is_given(table.size());
  for (std::size_t index = 0; members.find_first_not_of(' ') != kNowhere; ++index) {
    std::string_view member = members.substr(0, members.find(','));
    members.remove_prefix(std::min(member.size() + 1, members.size()));
    if (const auto equals = member.find('='); equals != kNowhere) {
      index = index_of_field(text, table, member.substr(0, equals));
      member.remove_prefix(equals + 1);
    }
    if (index == table.size()) text.reject("it has more values than there are fields");

    const Field<Fields>& field = table[index];
    if (is_given[index]) text.reject(concat(field.name, " is given twice"));
    is_given[index] = true;
    Words words(text, member);
    std::visit([&](auto place) { read_value(words, field.name, config.*place); }, field.member);
    if (!words.done()) words.expected(concat("a comma after ", field.name));
  }
  return config;
}

std::string_view before(const ConfigText& text, std::string_view rest, char closing) {
  const auto end = rest.find(closing);
  if (end == kNowhere) text.reject(concat("it is cut short before the closing '", closing, "'"));
  return rest.substr(0, end);
}

template <class Fields>
Config read_cpp_literal(const ConfigText& text, std::string_view rest) {
  const std::string_view members = before(text, rest, '}');
  const bool is_demangled = members.starts_with('(');  // it casts a number to DType
  return read_members(text, members, is_demangled ? all_zero<Fields>() : Fields{});
}

template <class Fields>
Config read_python_call(const ConfigText& text, std::string_view rest) {
  return read_members(text, before(text, rest, ')'), Fields{});
}

/// A form that may stand amid other text, and the reader of what follows its opening.
struct EmbeddedForm {
  std::string_view opening;
  Config (*read)(const ConfigText& text, std::string_view rest);
};

constexpr EmbeddedForm kEmbeddedForms[] = {
    {"tileattn_ampere_forward_", read_kernel_name<AmpereConfig>},
    {"tileattn_hopper_forward_", read_kernel_name<HopperConfig>},
    {"ampereconfig{", read_cpp_literal<AmpereConfig>},
    {"ampereconfig {", read_cpp_literal<AmpereConfig>},
    {"hopperconfig{", read_cpp_literal<HopperConfig>},
    {"hopperconfig {", read_cpp_literal<HopperConfig>},
    {"config(family= hopper ,", read_python_call<HopperConfig>},  // its quotes became spaces
    {"config(", read_python_call<AmpereConfig>},
};

}  // namespace

Config read_config(const ConfigText& text, std::string_view openings) {
  const std::string_view plain = text.plain();
  std::optional<Config> found;
  for (const auto& [opening, read] : kEmbeddedForms) {
    for (auto at = plain.find(opening); at != kNowhere; at = plain.find(opening, at + 1)) {
      const Config config = read(text, plain.substr(at + opening.size()));
      if (found && *found != config) text.reject("it holds more than one config");
      found = config;
    }
    if (found) return *found;
  }
  Words words(text, plain);
  if (words.accept("hopper")) return read_short_form<HopperConfig>(words, words.dtype());
  words.accept("ampere");
  return read_short_form<AmpereConfig>(words, words.dtype(openings));
}

}  // namespace tileattn
