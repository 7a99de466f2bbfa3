#include "cuda/backward/backward_kernel.hpp"

#include <cctype>
#include <string>

#include "cuda/kernel_source.hpp"
#include "cuda/kernel_table.hpp"
#include "cuda/variant.hpp"
#include "util/text.hpp"

namespace tileattn::cuda {
namespace {

struct Key {
  BackwardKernel kernel;
  int gpu;

  friend bool operator==(const Key&, const Key&) = default;

  [[nodiscard]] std::size_t hash() const {
    return kernel.name.size() * 31 + kernel.shared_bytes + gpu;
  }
};

std::string in_camel_case(std::string_view name) {
  std::string result;
  for (char before = '_'; const char letter : name) {
    if (letter != '_') result += before == '_' ? static_cast<char>(std::toupper(letter)) : letter;
    before = letter;
  }
  return result;
}

}  // namespace

runtime::KernelSource BackwardKernel::source() const {
  const std::string_view element = word_of(config.element);
  std::string symbol = concat("tileattn_", name, '_', words_of(variant), element);
  std::string literal = concat("BackwardConfig{Element::", element);
  for (const int field : {config.d_head, config.B_r, config.B_c, config.warps, config.stages,
                          config.v_stages, config.warp_rows}) {
    if (field != 0) symbol += concat('_', field);
    literal += concat(", ", field);
  }
  return instantiate(symbol, name,
                     concat(in_camel_case(name), '<', literal, "}, ", cpp_literal(variant), '>'));
}

const runtime::Kernel& BackwardKernel::on(const runtime::Gpu& gpu) const {
  static KernelTable<Key> kernels;
  // Those without shared memory only stream, and the L1's size limits their loads in flight.
  return kernels.find_or_load({*this, gpu.index}, [&] {
    return runtime::Kernel(gpu, source(), threads, shared_bytes, shared_bytes == 0);
  });
}

}  // namespace tileattn::cuda
