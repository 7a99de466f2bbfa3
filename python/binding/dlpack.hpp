// The part of DLPack's ABI (major version 1) that borrowing a tensor needs.
#pragma once

#include <cstdint>

namespace tileattn::python::dlpack {

inline constexpr std::uint32_t kMajorVersion = 1;
inline constexpr const char* kExchangeCapsuleName = "dlpack_exchange_api";

enum class DeviceType : std::int32_t { cpu = 1, cuda = 2 };
enum class TypeCode : std::uint8_t {
  signed_integer = 0,
  ieee_float = 2,
  brain_float = 4,
  boolean = 6
};

struct Tensor {
  void* data;
  DeviceType device_type;
  std::int32_t device_index;
  std::int32_t rank;
  TypeCode type_code;
  std::uint8_t bits;
  std::uint16_t lanes;
  const std::int64_t* shape;
  const std::int64_t* strides;
  std::uint64_t byte_offset;
};

/// A framework's table of functions. Each returns 0, or sets a Python exception.
struct ExchangeTable {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  const ExchangeTable* older_table;
  void* owning_conversions[3];
  int (*borrow)(void* object, Tensor* tensor);  ///< may be null
  int (*current_stream)(DeviceType device_type, std::int32_t device_index, void** stream);
};

}  // namespace tileattn::python::dlpack
