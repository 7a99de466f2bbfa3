#include "tileattn/reserved_sms.hpp"

#include <mutex>
#include <set>

#include "runtime/stream.hpp"
#include "util/text.hpp"

namespace tileattn {
namespace {

/// Threads may end theirs in any order.
struct Reservations {
  std::mutex mutex;
  std::multiset<int> counts{0};
};

Reservations& reservations() {
  static auto* const all = new Reservations;  // one may end while the process exits
  return *all;
}

}  // namespace

ReservedSms::ReservedSms(int count) : count_(count) {
  if (count < 0) refuse("count is ", count, ", but a number of SMs must be at least 0");
  auto& [mutex, counts] = reservations();
  const std::scoped_lock lock(mutex);
  counts.insert(count);
  runtime::set_reserved_sms(*counts.rbegin());
}

ReservedSms::~ReservedSms() {
  auto& [mutex, counts] = reservations();
  const std::scoped_lock lock(mutex);
  counts.erase(counts.find(count_));
  runtime::set_reserved_sms(*counts.rbegin());
}

}  // namespace tileattn
