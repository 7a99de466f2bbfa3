// Probes: tiny kernels that show what a primitive of device/ptx does.
//
// The same tests run on a GPU and on the emulator. What they expect comes from the PTX ISA, never
// from the emulator or the attention kernels, so that those two cannot agree on a mistake.
#pragma once

#include <gtest/gtest.h>

#include <bit>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "device/shared/types.hpp"
#include "runtime/compiler.hpp"
#include "runtime/kernel.hpp"
#include "runtime/tensor_map.hpp"

namespace tileattn::conformance {

using device::u32;
using Words = std::vector<u32>;

inline constexpr int kLanes = 32;
inline constexpr int kChunkWords = 4;
inline constexpr int kTwoWarps = 2 * kLanes;
inline constexpr int kWarpWords = kLanes * kChunkWords;  ///< a chunk for each lane

/// What an output word holds if the kernel never wrote it. As a float it is finite.
inline constexpr u32 kUnwritten = 0xcdcdcdcd;

/// The files of device/ptx, as the library holds them.
std::vector<runtime::EmbeddedSource> primitive_headers();

struct Launch {
  int blocks = 1;
  int threads = kLanes;
  int shared_bytes = 0;
  bool needs_hopper = false;
  runtime::LaunchOptions options = {};
  int times = 1;  ///< queued back to back, on the same buffers
  /// How `arguments.map` describes the input.
  std::optional<runtime::BoxedTensor> tensor = std::nullopt;
};

class UntypedProbe {
 public:
  UntypedProbe(const UntypedProbe&) = delete;
  UntypedProbe& operator=(const UntypedProbe&) = delete;

  /// Every probe of the program, whichever tests are selected.
  static std::span<const UntypedProbe* const> all();

  [[nodiscard]] bool needs_hopper() const { return launch_.needs_hopper; }
  [[nodiscard]] bool fits_the_gpu() const;

  [[nodiscard]] const std::string& body() const { return body_; }
  [[nodiscard]] const runtime::KernelSource& source() const { return source_; }

 protected:
  UntypedProbe(std::string_view name, Launch launch, std::string_view body,
               std::string_view in_type, std::string_view out_type);

  void run_on_gpu(std::span<const std::byte> in, std::span<std::byte> out) const;

 private:
  Launch launch_;
  std::string body_;
  runtime::KernelSource source_;
};

/// Define probes at namespace scope. Besides device/ptx, the statements of `body` may use:
///   in, out               the buffers, as `const In*` and `Out*`
///   in_bytes, out_bytes   the same, as pointers to char
///   out_count             the length of `out`
///   thread, kThreads      the thread's index in its block, and the size of the block
template <class In = u32, class Out = In>
class Probe : public UntypedProbe {
 public:
  Probe(std::string_view name, Launch launch, std::string_view body)
      : UntypedProbe(name, launch, body, type_name<In>(), type_name<Out>()) {}

  [[nodiscard]] std::vector<Out> run(const std::vector<In>& in, std::size_t out_count) const {
    std::vector<Out> out(out_count);
    run_on_gpu(std::as_bytes(std::span(in)), std::as_writable_bytes(std::span(out)));
    return out;
  }

  /// Runs the kernel, and compares all of its output.
  void expect(const std::vector<In>& in, const std::vector<Out>& expected) const {
    const std::vector<Out> out = run(in, expected.size());
    for (std::size_t i = 0; i < out.size(); ++i) {
      ASSERT_EQ(out[i], expected[i]) << "first at out[" << i << "] of " << source().name;
    }
  }

 private:
  template <class T>
  static constexpr std::string_view type_name() {
    static_assert(std::is_same_v<T, float> || std::is_same_v<T, u32>);
    return std::is_same_v<T, float> ? "float" : "u32";
  }
};

/// `value_at(0)` to `value_at(count - 1)`.
template <class T = u32, class Function>
std::vector<T> tabulate(int count, Function value_at) {
  std::vector<T> values(count);
  for (int i = 0; i < count; ++i) values[i] = static_cast<T>(value_at(i));
  return values;
}

inline u32 bf16_of(int small_integer) {
  return std::bit_cast<u32>(static_cast<float>(small_integer)) >> 16;
}

inline u32 fp16_of(int small_integer) {
  if (small_integer == 0) return 0;
  const u32 bits = std::bit_cast<u32>(static_cast<float>(small_integer));
  const u32 exponent = (bits >> 23 & 0xff) - 127 + 15;
  return (bits >> 31) << 15 | exponent << 10 | (bits >> 13 & 0x3ff);
}

inline u32 e4m3_of(int small_integer) {
  if (small_integer == 0) return 0;
  const u32 bits = std::bit_cast<u32>(static_cast<float>(small_integer));
  return (bits >> 31) << 7 | ((bits >> 23 & 0xff) - 127 + 7) << 3 | (bits >> 20 & 7);
}

/// None is zero and no two are equal, so a word that lands in the wrong place shows.
inline Words distinct_words(int count) {
  return tabulate(count, [](u32 i) { return (i + 1) * 0x01030507U; });
}

}  // namespace tileattn::conformance
