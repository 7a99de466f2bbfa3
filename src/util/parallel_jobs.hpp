#pragma once

#include <functional>

namespace tileattn {

/// Runs the slow jobs 0 to count - 1, on a thread for each core that this one may use.
///
/// `progress`, unless empty, is called on the caller's thread: at the start, as jobs finish, and
/// ten times a second in between, so that it can notice an interrupt. Once it or a job throws, no
/// more jobs start; the exception is passed on when the running ones have ended.
void run_in_parallel(int count, const std::function<void(int index)>& job,
                     const std::function<void(int done, int total)>& progress);

}  // namespace tileattn
