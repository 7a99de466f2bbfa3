// The members of Kernel that backward.cpp defines.
#pragma once

#include "core/backward_problem.hpp"
#include "cpu/kernel.hpp"
#include "cpu/simd/vector.hpp"

namespace tileattn::cpu::TILEATTN_ISA {

void backward(const BackwardProblem& problem, Claim& claim, GradientSums* d_bias,
              GradientSums* d_sinks);

void narrow(const float* from, Index count, DType dtype, void* to, Index stride);

}  // namespace tileattn::cpu::TILEATTN_ISA
