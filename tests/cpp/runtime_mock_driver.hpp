// A driver that runs no code but holds callers to the real one's rules. It has three GPUs, of
// capability 9.0, 8.6 and 7.5. MOCK_CUDA_VERSION and MOCK_CUDA_INIT_RESULT change its answers.
#pragma once

#include <cuda.h>

/// A test creates a context by declaring one, and destroys it by giving it another id or none.
struct CUctx_st {
  int gpu = 0;
  unsigned long long id = 0;
  int multiprocessors = 132;
  bool is_green = false;
  bool has_clusters = true;
  int allocations = 0;
};

struct CUstream_st {
  CUcontext context;
  unsigned long long id = 1;
};

/// A mock kernel's one parameter points to this, and launching fills it in.
struct MockLaunch {
  int gpu = -1;
  unsigned ctas = 0;
  unsigned threads = 0;
  unsigned shared_bytes = 0;
  int carveout_percent = 0;
  void* stream = nullptr;
  unsigned cluster = 1;
  bool is_dependent = false;
  CUcontext context = nullptr;
};
