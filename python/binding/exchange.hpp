#pragma once

#include <dlpack/dlpack.h>

#include <array>
#include <cstdint>
#include <optional>
#include <utility>

#include "binding.hpp"
#include "core/describe.hpp"
#include "tileattn/view.hpp"

namespace tileattn::python {

/// Torch's tensors, streams and allocator, reached without running any Python code.
class Exchange {
 public:
  /// `capsule` holds DLPack's exchange table for `torch.Tensor`. Where torch has them,
  /// `new_on_gpu(shape, strides, dtype)` allocates on the GPU that `current_gpu()` names.
  Exchange(nb::handle capsule, nb::handle torch, nb::object new_on_gpu, nb::object current_gpu);

  /// Whether `capsule` is a table that the constructor takes.
  static bool understands(nb::handle capsule);

  /// The same for tensors in SDPA's order: those with four axes are (batch, heads, seq, dim).
  /// Their views still have the kernels' order.
  [[nodiscard]] Exchange with_heads_first() const;

  /// Whether torch is in a mode that has a say in every operation: forward-mode differentiation,
  /// autocast, or a dispatch mode such as a tracer's.
  [[nodiscard]] bool is_in_a_mode() const;

  [[nodiscard]] bool is_tensor(nb::handle object) const;

  /// Nothing unless the object is a plain tensor, of which a View tells the whole truth, and its
  /// storage holds all its elements.
  [[nodiscard]] std::optional<View> view_of(nb::handle tensor) const;

  /// Whether it is a plain tensor whose storage has not been shrunk or freed, as FSDP does.
  [[nodiscard]] bool fits_storage(nb::handle tensor) const;

  /// Whether torch itself would write to this plain tensor.
  [[nodiscard]] bool is_writable(nb::handle tensor) const;

  /// Tells autograd that a kernel wrote to the tensor.
  void note_write(nb::handle tensor) const { increment_version_(tensor); }

  [[nodiscard]] void* current_stream(Device device) const;

  /// A tensor on the device of `like`, and its contiguous view. With the heads first, its axes lie
  /// in memory in the order of `like`'s, as in SDPA.
  [[nodiscard]] std::pair<nb::object, View> allocate(nb::handle like, Device device, DType dtype,
                                                     const Axes& shape) const;

 private:
  /// A function of torch's stable C interface. It returns 0 on success.
  using TensorQuery = std::int32_t(void** tensor, std::int64_t* answer);

  [[nodiscard]] bool has_plain_type(nb::handle object) const;
  [[nodiscard]] bool fits_storage(nb::handle tensor, const DLTensor& borrowed) const;
  [[nodiscard]] bool is_current(int gpu) const;
  /// From a tensor's order of axes to its view's, or back.
  [[nodiscard]] Axes reordered(Axes axes) const;
  [[nodiscard]] std::optional<View> to_view(const DLTensor& tensor) const;
  [[nodiscard]] std::optional<DLTensor> borrow(nb::handle tensor) const;

  const DLPackExchangeAPI* table_;  // lives as long as the process
  bool has_heads_first_ = false;
  TensorQuery* storage_bytes_ = nullptr;
  TensorQuery* storage_offset_ = nullptr;
  nb::object tensor_type_;
  nb::object parameter_type_;
  std::array<nb::object, kDTypes.size()> dtypes_;  // none where torch lacks one
  nb::object is_grad_enabled_;
  nb::object is_inference_mode_enabled_;
  nb::object is_autocast_enabled_;
  nb::object count_dispatch_modes_;
  nb::object is_jit_tracing_;
  nb::object increment_version_;
  nb::object forward_ad_;
  nb::object level_name_;
  nb::object new_on_gpu_;
  nb::object current_gpu_;
  // Looked up once, on the type.
  nb::object new_empty_;
  nb::object new_empty_strided_;
  nb::object is_neg_;
  nb::object is_inference_;
  nb::object requires_grad_;
  nb::object implementation_;
};

}  // namespace tileattn::python
