// What a kernel compiled for the host may ask of the emulator. Like device code it includes no
// standard header, which keeps each compilation short.
#pragma once

#include "device/shared/element.hpp"
#include "device/shared/tensor.hpp"

namespace emulator {

using tileattn::device::Chunk;
using tileattn::device::Corner;
using tileattn::device::Element;
using tileattn::device::TensorMap;
using tileattn::device::u32;
using tileattn::device::u64;

/// As a default argument: the line of the kernel that made the call.
struct Site {
  constexpr Site(const char* file_name = __builtin_FILE(), int line_number = __builtin_LINE())
      : file(file_name), line(line_number) {}

  const char* file;
  int line;
};

struct EntryPoint {
  void (*run)(const void* arguments);
  int argument_bytes;
  int most_threads;
};

int thread_index();
int block_index();
u32 shared_memory();

void sync_block(Site site);
void sync_warp(Site site);
void sync_cluster(Site site);
void wait_for_earlier_kernels();
/// Returns whether any thread that waited voted yes.
bool come_to_named_barrier(int id, int threads, bool waits, Site site, bool vote = false);
u32 shuffle(u32 value, int from_lane, Site site);
int reduce_lanes(int own, int (*combine)(int, int), Site site);
bool any_lane(bool vote, Site site);
bool any_thread(bool vote, Site site);

void load_global(void* to, const char* address, u32 size, Site site);
void peek_global(void* to, const char* address, u32 size, Site site);
void store_global(char* address, const void* from, u32 size, Site site);
void discard_global(char* line, Site site);
u32 increment(u32* counter, u32 last, Site site);
void load_shared(void* to, u32 address, u32 size, Site site);
void store_shared(u32 address, const void* from, u32 size, Site site);

void copy_async(u32 to, const char* from, u32 size, bool exists, Site site);
void commit_copies();
void wait_for_copies(int pending_groups);

void load_matrices(u32 (&matrices)[4], u32 row_address, bool transposed, Site site);
void store_matrices(u32 row_address, const u32 (&matrices)[4], Site site);
void mma(Element element, float (&c)[4], const u32 (&a)[4], u32 b_first, u32 b_second, Site site);

void init_mbarrier(u32 barrier, int arrivals, Site site);
void arrive(u32 barrier, int bytes, Site site);
void arrive_after_copies(u32 barrier, Site site);
void arrive_in_block(u32 barrier, u32 rank, Site site);
void wait_for_phase(u32 barrier, u32 parity, Site site);
void load_box(u32 to, const TensorMap& map, Corner corner, u32 barrier, Site site);
void multicast_box(u32 to, const TensorMap& map, Corner corner, u32 barrier, Site site);
void prefetch_box(const TensorMap& map, Corner corner, Site site);
void load_bulk(u32 to, const char* from, int bytes, u32 barrier, Site site);

void write_bulk(char* to, u32 from, int bytes, bool adds, Site site);
void store_box(const TensorMap& map, Corner corner, u32 from, Site site);
void commit_box_stores();
void wait_for_bulk_reads(Site site);
void wait_for_bulk_writes(Site site);
void fence_shared_for_async();

void signal(u32* count, Site site);
void wait_for_signals(const u32* count, u32 least, Site site);

struct Wgmma {
  Element element;
  int columns;
  float* c;
  const u32* a_registers;  ///< null if A is in shared memory
  u64 a_descriptor;
  u64 b_descriptor;
  bool a_holds_transpose;
  bool b_holds_transpose;
  bool add;
};

void wgmma(Wgmma mine, Site site);
void fence_wgmma(Site site);
void commit_wgmma(Site site);
void wait_for_wgmma(int pending_groups, Site site);

float unpack(Element element, u32 bits);
u32 pack(Element element, float first, float second);

}  // namespace emulator
