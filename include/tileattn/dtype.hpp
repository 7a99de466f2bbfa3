// Also compiled into the GPU kernels, so it includes nothing.
#pragma once

namespace tileattn {

/// Element types. Attention runs in fp16 and bf16, and on the CPU also in fp32. For inference its
/// inputs may be e4m3, the FP8 format that ends at 448 and has no infinity. The others are for
/// offsets and masks; a boolean is one byte, and true unless zero.
enum class DType { fp16, bf16, fp32, int32, int64, boolean, e4m3 };

}  // namespace tileattn
