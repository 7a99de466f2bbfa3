// The part of the C library that NVRTC has built in, as far as the kernels use it.
#pragma once

extern "C" {
float ceilf(float), cosf(float), erff(float), exp2f(float), expf(float), fabsf(float);
float floorf(float), log2f(float), logf(float), rintf(float), sinf(float), sqrtf(float);
float tanhf(float), fmodf(float, float), powf(float, float);
}
