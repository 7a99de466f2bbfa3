// The builds of the CPU kernels that the tests run.
#pragma once

#include <vector>

#include "cpu/dispatch.hpp"

namespace tileattn::cpu {

namespace amx_model {
/// The AMX kernels, on the instructions of amx_model.hpp.
extern const InstructionSet kKernels;
}  // namespace amx_model

namespace test {

/// Those that this machine runs, and the AMX model.
inline std::vector<const InstructionSet*> tested_instruction_sets() {
  std::vector<const InstructionSet*> sets = supported_instruction_sets();
#ifdef __x86_64__
  sets.push_back(&amx_model::kKernels);
#endif
  return sets;
}

inline const InstructionSet& fastest() { return *supported_instruction_sets().back(); }

/// Whether P and dS are rounded to bf16. Otherwise all arithmetic is fp32.
inline bool runs_on_amx(const InstructionSet& isa, DType dtype) {
  return kernels_for(isa, dtype).name.starts_with("amx");
}

/// For schedules that are the same on every machine.
inline const InstructionSet kLikeAvx512 = [] {
  InstructionSet isa = *supported_instruction_sets().front();
  isa.panel_rows = 48;
  return isa;
}();

}  // namespace test
}  // namespace tileattn::cpu
