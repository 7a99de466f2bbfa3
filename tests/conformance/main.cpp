#include <gtest/gtest.h>

#include <cstdio>
#include <string_view>

#include "runtime/gpu.hpp"

// A missing GPU is a failure unless the caller allows it, or an emulator that does not load would
// go unnoticed.
int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  const bool may_skip = argc > 1 && std::string_view(argv[1]) == "--skip-without-gpu";
  if (may_skip && tileattn::runtime::gpu_count() == 0) {
    std::puts("Skipped: needs a GPU");
    return TILEATTN_SKIP_STATUS;
  }
  return RUN_ALL_TESTS();
}
