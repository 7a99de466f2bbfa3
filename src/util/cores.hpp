#pragma once

#include <sched.h>

#include <algorithm>
#include <thread>

namespace tileattn {

/// How many cores the calling thread may use; at least 1.
inline int available_cores() {
#ifdef __linux__
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) == 0) return CPU_COUNT(&cores);
#endif
  return std::max(static_cast<int>(std::thread::hardware_concurrency()), 1);
}

}  // namespace tileattn
