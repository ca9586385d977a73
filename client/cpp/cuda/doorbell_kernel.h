// The one kernel that a client launches. It is PTX so that the client builds without a toolkit.

#ifndef EXPERTD_CLIENT_CPP_CUDA_DOORBELL_KERNEL_H_
#define EXPERTD_CLIENT_CPP_CUDA_DOORBELL_KERNEL_H_

#include <cstddef>
#include <cstdint>

namespace expertd {
inline namespace api {

// A copy between device addresses.
struct DeviceCopy {
  uint64_t to;
  uint64_t from;
  uint64_t bytes;
};

// Sets `planes` times `rows` runs of `row_bytes` to `byte`, unless there is a `guard` and that word
// does not hold `serial`.
struct DeviceFill {
  uint64_t address = 0;
  uint64_t row_bytes = 0;
  uint64_t rows = 1;
  uint64_t row_pitch = 0;
  uint64_t planes = 1;
  uint64_t plane_pitch = 0;
  uint64_t guard = 0;
  uint32_t serial = 0;
  uint32_t byte = 0;
};

// With a `number`, the kernel copies, and then writes it to the cell's state.
//
// Without, it spins until the cell is released, and then copies. If `patience_ns` pass first, it
// sets `gave_up` and withdraws the ring. If the call has failed or the ring is withdrawn, it then
// sets both `poisoned` words and does the fills.
struct DoorbellArgs {
  static constexpr uint32_t kMaxCopies = 4, kMaxFills = 6;

  uint64_t cell;
  uint64_t gave_up;
  uint64_t patience_ns;
  uint32_t number;
  uint32_t count;
  DeviceCopy copies[kMaxCopies];  // In multiples of 4 bytes. Those of 16 are quicker.
  uint64_t poisoned[2];
  uint32_t fill_count;
  DeviceFill fills[kMaxFills];
};
static_assert(offsetof(DoorbellArgs, copies) == 32 && offsetof(DoorbellArgs, poisoned) == 128 &&
              offsetof(DoorbellArgs, fills) == 152 && sizeof(DoorbellArgs) == 536);

// For absl::Substitute: $0 is the target, and $1 is "//" before sm_90. The grid is one block or one
// cluster, and has a power of two of threads. Only one reads the cell, since more would take turns
// of over 1 us each. A copy starts at the thread after the last one's end, so small ones travel
// together. Copies load from the L2 cache, where the daemon's writes are once the cell says so, and
// each thread fences its own stores, so the barriers need order no memory. Only the first block
// learns of a failure. It waits for the others to exit, and then fills over what they have copied.
inline constexpr char kDoorbellKernel[] = R"(
.version 8.0
.target $0
.address_size 64
.visible .entry expertd_doorbell(.param .align 8 .b8 args[536]) .maxntid 1024 {
  .reg .pred rings, follower, cluster, stop, failed, p<4>;
  .reg .b32 number, count, block, blocks, thread, threads, mask, units, a<4>, b<4>, c<4>, d<4>;
  .reg .b64 rows, row, planes, plane, pitch<2>;
  .reg .b64 cell, flag, state, now, deadline, copy, to, from, bytes, bits, step, at<4>, address;
  ld.param.u64 cell, [args];
  ld.param.u32 number, [args + 24];
  ld.param.u32 count, [args + 28];
  mov.u32 thread, %tid.x;
  mov.u32 threads, %ntid.x;
  mov.u32 block, %ctaid.x;
  mov.u32 blocks, %nctaid.x;
  mad.lo.u32 thread, block, threads, thread;
  mul.lo.u32 threads, threads, blocks;
  sub.u32 mask, threads, 1;
  mov.u64 copy, args;
  setp.ne.u32 rings, number, 0;
  setp.ne.u32 follower, thread, 0;
  setp.ne.u32 cluster, blocks, 1;
  setp.ne.u32 failed, 0, 0;
  $1 griddepcontrol.wait;
  @rings bra next_copy;

  @follower bra released;
  ld.param.u64 deadline, [args + 16];
  mov.u64 now, %globaltimer;
  add.u64 deadline, deadline, now;
spin:
  ld.acquire.sys.global.v2.b64 {state, flag}, [cell];  // RingCell's state, withdrawn and failed
  shr.u64 bits, state, 32;
  and.b64 flag, flag, 0xffffffff;
  or.b64 bits, bits, flag;
  setp.ne.u64 failed, bits, 0;
  and.b64 state, state, 0x180000000;  // RingCell::kReleased
  setp.ne.u64 stop, state, 0;
  @stop bra released;
  mov.u64 now, %globaltimer;
  setp.lt.u64 p0, now, deadline;
  @p0 bra spin;
  ld.param.u64 flag, [args + 8];
  st.relaxed.sys.global.u32 [flag], 1;
  st.release.sys.global.u32 [cell + 4], 1;
  setp.eq.u32 failed, 0, 0;
released:
  @!cluster barrier.sync 0;
  $1 @cluster barrier.cluster.arrive.relaxed;
  $1 @cluster barrier.cluster.wait;

next_copy:
  setp.eq.u32 stop, count, 0;
  @stop bra copied;
  sub.u32 count, count, 1;
  ld.param.u64 to, [copy + 32];
  ld.param.u64 from, [copy + 40];
  ld.param.u64 bytes, [copy + 48];
  add.u64 copy, copy, 24;
  or.b64 bits, to, from;
  or.b64 bits, bits, bytes;
  and.b64 bits, bits, 15;
  setp.ne.u64 p0, bits, 0;
  cvt.u32.u64 units, bytes;
  @p0 bra by_words;

  mul.wide.u32 at0, thread, 16;
  mul.wide.u32 step, threads, 16;
  shr.u32 units, units, 4;
  sub.u32 thread, thread, units;
  and.b32 thread, thread, mask;
four_vectors:
  setp.ge.u64 stop, at0, bytes;
  @stop bra next_copy;
  add.u64 at1, at0, step;
  add.u64 at2, at1, step;
  add.u64 at3, at2, step;
  setp.lt.u64 p1, at1, bytes;
  setp.lt.u64 p2, at2, bytes;
  setp.lt.u64 p3, at3, bytes;
  add.u64 address, from, at0;     ld.global.cg.v4.b32 {a0, a1, a2, a3}, [address];
  add.u64 address, from, at1; @p1 ld.global.cg.v4.b32 {b0, b1, b2, b3}, [address];
  add.u64 address, from, at2; @p2 ld.global.cg.v4.b32 {c0, c1, c2, c3}, [address];
  add.u64 address, from, at3; @p3 ld.global.cg.v4.b32 {d0, d1, d2, d3}, [address];
  add.u64 address, to, at0;       st.global.v4.b32 [address], {a0, a1, a2, a3};
  add.u64 address, to, at1;   @p1 st.global.v4.b32 [address], {b0, b1, b2, b3};
  add.u64 address, to, at2;   @p2 st.global.v4.b32 [address], {c0, c1, c2, c3};
  add.u64 address, to, at3;   @p3 st.global.v4.b32 [address], {d0, d1, d2, d3};
  add.u64 at0, at3, step;
  bra four_vectors;

by_words:
  mul.wide.u32 at0, thread, 4;
  mul.wide.u32 step, threads, 4;
  shr.u32 units, units, 2;
  sub.u32 thread, thread, units;
  and.b32 thread, thread, mask;
one_word:
  setp.ge.u64 stop, at0, bytes;
  @stop bra next_copy;
  add.u64 address, from, at0; ld.global.cg.b32 a0, [address];
  add.u64 address, to, at0;   st.global.b32 [address], a0;
  add.u64 at0, at0, step;
  bra one_word;

copied:
  @!rings bra waited;
  ld.param.u32 count, [args + 28];
  setp.eq.u32 stop, count, 0;
  @stop bra ring;
  fence.acq_rel.gpu;
  @!cluster barrier.sync 0;
  $1 @cluster barrier.cluster.arrive.relaxed;
  $1 @cluster barrier.cluster.wait;
  @follower ret;
ring:
  st.relaxed.sys.global.u32 [cell], number;
  ret;

waited:
  setp.ne.u32 stop, block, 0;
  @stop fence.acq_rel.gpu;
  @stop ret;
  barrier.red.or.pred failed, 0, failed;
  @!failed ret;
  $1 @cluster barrier.cluster.arrive;
  $1 @cluster barrier.cluster.wait;
  ld.param.u64 flag, [args + 128];
  @!follower st.relaxed.sys.global.u32 [flag], 1;
  ld.param.u64 flag, [args + 136];
  @!follower st.release.sys.global.u32 [flag], 1;
  ld.param.u32 count, [args + 144];
  mov.u32 thread, %tid.x;
  mov.u32 threads, %ntid.x;
  cvt.u64.u32 step, threads;
  mov.u64 copy, args;
next_fill:
  setp.eq.u32 stop, count, 0;
  @stop ret;
  sub.u32 count, count, 1;
  ld.param.u64 to, [copy + 152];
  ld.param.u64 bytes, [copy + 160];
  ld.param.u64 rows, [copy + 168];
  ld.param.u64 pitch0, [copy + 176];
  ld.param.u64 planes, [copy + 184];
  ld.param.u64 pitch1, [copy + 192];
  ld.param.u64 flag, [copy + 200];
  ld.param.u32 a0, [copy + 208];
  ld.param.u32 a1, [copy + 212];
  add.u64 copy, copy, 64;
  mov.u32 a2, a0;
  setp.ne.u64 p0, flag, 0;
  @p0 ld.acquire.sys.global.u32 a2, [flag];
  setp.ne.u32 stop, a2, a0;
  @stop bra next_fill;
  mov.u64 plane, 0;
next_plane:
  mov.u64 row, 0;
next_row:
  mad.lo.u64 from, plane, pitch1, to;
  mad.lo.u64 from, row, pitch0, from;
  cvt.u64.u32 at0, thread;
next_byte:
  .pragma "nounroll";
  setp.lt.u64 p0, at0, bytes;
  add.u64 address, from, at0;
  @p0 st.global.u8 [address], a1;
  add.u64 at0, at0, step;
  @p0 bra next_byte;
  add.u64 row, row, 1;
  setp.lt.u64 p0, row, rows;
  @p0 bra next_row;
  add.u64 plane, plane, 1;
  setp.lt.u64 p0, plane, planes;
  @p0 bra next_plane;
  bra next_fill;
}
)";

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_CUDA_DOORBELL_KERNEL_H_
