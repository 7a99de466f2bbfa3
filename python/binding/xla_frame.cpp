#include "xla_frame.hpp"

#include <algorithm>
#include <cstddef>
#include <exception>
#include <span>

#include "binding.hpp"
#include "runtime/gpu.hpp"
#include "runtime/stream.hpp"
#include "util/text.hpp"

namespace tileattn::python {
namespace {

std::string_view text_in(const XLA_FFI_ByteSpan& bytes) { return {bytes.ptr, bytes.len}; }

DType dtype_in(const XLA_FFI_Buffer& buffer, std::string_view name) {
  switch (buffer.dtype) {
    case XLA_FFI_DataType_F16:
      return DType::fp16;
    case XLA_FFI_DataType_BF16:
      return DType::bf16;
    case XLA_FFI_DataType_F32:
      return DType::fp32;
    case XLA_FFI_DataType_S32:
      return DType::int32;
    case XLA_FFI_DataType_S64:
      return DType::int64;
    case XLA_FFI_DataType_PRED:
      return DType::boolean;
    case XLA_FFI_DataType_F8E4M3FN:
      return DType::e4m3;
    default:
      fail("XLA passed ", name, " with the unknown dtype ", static_cast<int>(buffer.dtype));
  }
}

/// Null unless `name` is among the words of `names`.
const XLA_FFI_Buffer* buffer_named(std::string_view name, std::string_view names,
                                   void* const* buffers, std::int64_t count) {
  for (std::int64_t place = 0; place < count; ++place) {
    const std::string_view word = names.substr(0, names.find(' '));
    if (word == name) return static_cast<const XLA_FFI_Buffer*>(buffers[place]);
    names.remove_prefix(std::min(word.size() + 1, names.size()));
  }
  return nullptr;
}

void* stream_in(const XLA_FFI_CallFrame& frame) {
  XLA_FFI_Stream_Get_Args query{XLA_FFI_Stream_Get_Args_STRUCT_SIZE, nullptr, frame.ctx, nullptr};
  if (XLA_FFI_Error* const error = frame.api->XLA_FFI_Stream_Get(&query)) {
    XLA_FFI_Error_Destroy_Args unused{XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
    frame.api->XLA_FFI_Error_Destroy(&unused);
    fail("XLA has no CUDA stream for this call");
  }
  return query.stream;
}

/// Older frames do not name their device, but only a stream's own GPU accepts it. The thread's last
/// GPU is tried first.
int gpu_that_owns(void* stream) {
  thread_local int index = 0;
  const int count = runtime::gpu_count();
  for (int tried = 1;; ++tried) {
    try {
      return runtime::Stream(index, stream).gpu().index;
    } catch (const Error&) {
      if (tried >= count) throw;
      index = (index + 1) % count;
    }
  }
}

/// XLA rejects a handler that is newer than itself, and in time drops old ones. So the handler
/// claims the newest version that both know. A runtime that passes no API here has version 0.1.
void state_version(const XLA_FFI_Api* api, XLA_FFI_Metadata& metadata) {
  const int minor =
      api == nullptr ? 1 : std::min(api->api_version.minor_version, XLA_FFI_API_MINOR);
  metadata.api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR, minor};
  metadata.traits = 0;
}

XLA_FFI_Error* new_error(const XLA_FFI_Api& api, XLA_FFI_Error_Code code, const char* message) {
  XLA_FFI_Error_Create_Args error{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, message, code};
  return api.XLA_FFI_Error_Create(&error);
}

}  // namespace

XlaFrame::XlaFrame(const XLA_FFI_CallFrame& frame, Device::Kind kind) : frame_(frame) {
  if (kind == Device::Kind::cpu) return;
  stream_ = stream_in(frame);
  device_ = Device::cuda(gpu_that_owns(stream_));
}

std::optional<View> XlaFrame::find(std::string_view name) const {
  const XLA_FFI_Buffer* buffer =
      buffer_named(name, text("operands").value_or(""), frame_.args.args, frame_.args.size);
  if (buffer == nullptr) {
    buffer = buffer_named(name, text("results").value_or(""), frame_.rets.rets, frame_.rets.size);
  }
  if (buffer == nullptr) return std::nullopt;
  const Axes shape(std::span(buffer->dims, static_cast<std::size_t>(buffer->rank)));
  return View::contiguous(buffer->data, dtype_in(*buffer, name), shape, device_);
}

View XlaFrame::at(std::string_view name) const {
  if (const std::optional<View> view = find(name)) return *view;
  fail("XLA passed no buffer named ", name);
}

const void* XlaFrame::attribute(std::string_view name, XLA_FFI_AttrType type) const {
  const XLA_FFI_Attrs& attributes = frame_.attrs;
  for (std::int64_t place = 0; place < attributes.size; ++place) {
    if (text_in(*attributes.names[place]) != name) continue;
    if (attributes.types[place] != type) fail("XLA passed ", name, " as the wrong kind of value");
    return attributes.attrs[place];
  }
  return nullptr;
}

template <class Number>
std::optional<Number> XlaFrame::scalar(std::string_view name, XLA_FFI_DataType dtype) const {
  const auto* found = static_cast<const XLA_FFI_Scalar*>(attribute(name, XLA_FFI_AttrType_SCALAR));
  if (found == nullptr) return std::nullopt;
  if (found->dtype != dtype) fail("XLA passed ", name, " as the wrong kind of number");
  return *static_cast<const Number*>(found->value);
}

std::optional<std::int64_t> XlaFrame::integer(std::string_view name) const {
  return scalar<std::int64_t>(name, XLA_FFI_DataType_S64);
}

std::optional<double> XlaFrame::real(std::string_view name) const {
  return scalar<double>(name, XLA_FFI_DataType_F64);
}

std::optional<std::string_view> XlaFrame::text(std::string_view name) const {
  const auto* found =
      static_cast<const XLA_FFI_ByteSpan*>(attribute(name, XLA_FFI_AttrType_STRING));
  return found != nullptr ? std::optional(text_in(*found)) : std::nullopt;
}

XLA_FFI_Error* handle_frame(XLA_FFI_CallFrame& frame, Device::Kind kind,
                            void (*run)(const XlaFrame&)) noexcept {
  for (XLA_FFI_Extension_Base* link = frame.extension_start; link != nullptr; link = link->next) {
    if (link->type != XLA_FFI_Extension_Metadata) continue;
    state_version(frame.api, *reinterpret_cast<XLA_FFI_Metadata_Extension*>(link)->metadata);
    return nullptr;
  }
  try {
    run(XlaFrame(frame, kind));
    return nullptr;
  } catch (const nb::python_error& error) {
    // It comes from a signal handler or a warning. XLA cannot carry it, so Ctrl-C is raised anew.
    const nb::gil_scoped_acquire locked;
    const char* const message = error.what();  // it runs Python, which would take the interrupt
    if (error.matches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
    return new_error(*frame.api, XLA_FFI_Error_Code_CANCELLED, message);
  } catch (const Error& error) {
    const bool is_refusal = error.kind() != Error::Kind::runtime;
    return new_error(*frame.api,
                     is_refusal ? XLA_FFI_Error_Code_INVALID_ARGUMENT : XLA_FFI_Error_Code_INTERNAL,
                     error.what());
  } catch (const std::exception& error) {
    return new_error(*frame.api, XLA_FFI_Error_Code_INTERNAL, error.what());
  }
}

}  // namespace tileattn::python
