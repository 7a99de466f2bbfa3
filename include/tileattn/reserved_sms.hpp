#pragma once

namespace tileattn {

/// While one lives, GPU calls on all threads plan for `count` SMs fewer, and so leave those to
/// other kernels, such as NCCL's. Of several, the largest counts. A call always keeps two SMs.
class ReservedSms {
 public:
  /// Throws if `count` is negative.
  explicit ReservedSms(int count);
  ReservedSms(const ReservedSms&) = delete;
  ReservedSms& operator=(const ReservedSms&) = delete;
  ~ReservedSms();

 private:
  int count_;
};

}  // namespace tileattn
