// The driver's objects that driver.cpp and contexts.cpp share.
#pragma once

#include <cuda.h>

#include <atomic>

struct CUctx_st {
  int multiprocessors;
  static inline std::atomic<unsigned long long> count;
  unsigned long long id = ++count;
};

struct CUstream_st {
  CUcontext context;
  CUgraph recording = nullptr;
  static inline std::atomic<unsigned long long> count;
  unsigned long long id = ++count;
};

namespace emulator {

// A tiny GPU, so that small problems already outgrow it.
inline constexpr int kMultiprocessors = 4;

/// Null if the thread has none.
CUcontext current_context();

template <class Result, class Value>
CUresult answer(Result* result, Value value) {
  *result = value;
  return CUDA_SUCCESS;
}

inline CUresult require(bool condition) {
  return condition ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

template <class Object>
CUresult destroy(Object* object) {
  delete object;
  return CUDA_SUCCESS;
}

}  // namespace emulator
