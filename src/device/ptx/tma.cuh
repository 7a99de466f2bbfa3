// The tensor memory accelerator: one thread starts the copy of a whole box. A map must be a kernel
// argument.
#pragma once

#include "device/shared/tensor.hpp"

namespace tileattn::device::ptx {

#define TILEATTN_BOX(map, corner)                                                       \
  "l"(&map), "r"(corner.column), "r"(corner.row), "r"(corner.origin), "r"(corner.head), \
      "r"(corner.batch)

/// What lies outside the tensor arrives as zeros. All the box's bytes count towards `barrier`.
__forceinline__ void load_box(u32 to, const TensorMap& map, Corner corner, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%6], [%0, {%1, %2, %3, %4, %5}], [%7];" ::TILEATTN_BOX(map, corner),
      "r"(to), "r"(barrier)
      : "memory");
}

/// The same for a box that nobody reads again: it is the first to leave the L2.
__forceinline__ void load_box_once(u32 to, const TensorMap& map, Corner corner, u32 barrier) {
  asm volatile(
      "{\n.reg .b64 policy;\ncreatepolicy.fractional.L2::evict_first.b64 policy;\n"
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%6], [%0, {%1, %2, %3, %4, %5}], [%7], policy;\n}" ::TILEATTN_BOX(map, corner),
      "r"(to), "r"(barrier)
      : "memory");
}

/// The same as load_box into both blocks of a cluster of two, each at `to` and counted by its own
/// `barrier`.
__forceinline__ void multicast_box(u32 to, const TensorMap& map, Corner corner, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%6], [%0, {%1, %2, %3, %4, %5}], [%7], %8;" ::TILEATTN_BOX(map, corner),
      "r"(to), "r"(barrier), "h"(u16{0b11})
      : "memory");
}

/// The other way, as one of the thread's bulk stores once commit_box_stores() has followed. What
/// lies past the tensor's end is dropped. No coordinate may be negative.
__forceinline__ void store_box(const TensorMap& map, Corner corner, u32 from) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4, %5}], [%6];" ::
          TILEATTN_BOX(map, corner),
      "r"(from)
      : "memory");
}

__forceinline__ void commit_box_stores() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

/// Starts to bring the box into the L2.
__forceinline__ void prefetch_box(const TensorMap& map, Corner corner) {
  asm volatile(
      "cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::TILEATTN_BOX(
          map, corner)
      : "memory");
}

/// Spares the first copy its wait for the map itself.
__forceinline__ void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

}  // namespace tileattn::device::ptx
