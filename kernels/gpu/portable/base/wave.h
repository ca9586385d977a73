// What a portable kernel may ask of a GPU. CUDA, HIP and SYCL each supply a Wave
// and a Launcher, so one source runs at 16, 32 and 64 lanes.
//
// A *body* is a trivially copyable struct that holds a kernel's parameters:
//
//   struct Body {
//     static constexpr int kThreads = 256;     // A block's; a multiple of 64.
//     static constexpr int kResidentBlocks = 2;  // Optional: leave registers for this many.
//     using EndsOp = void;                     // Optional: it is brief, and an op's last.
//     struct Local { ... };                    // The block's local memory, uninitialised.
//     template <typename Wave>
//     EXPERTD_DEVICE void operator()(const Wave& wave, Local& local) const;
//   };
//
// A *Wave* offers:
//
//   kWidth                   lanes in a wave, a compile-time constant
//   thread(), lane()         this thread's place in its block and in its wave
//   block(), blocks()        this block's place in the grid, and the grid's size
//   Shuffle(v, lane), ShuffleXor(v, mask)     of any 32-bit value
//   Ballot(predicate)        bit i of a uint64_t is lane i's predicate
//   Sum(v)                   of the lanes' int32_t values
//   SyncWave(), Barrier()    order local memory in the wave, and all memory in the block
//   AtomicAdd(int32_t*, v), AtomicMin(uint64_t*, v)     relaxed, on local or device memory
//   AtomicCompareExchange(uint64_t*, expected, v)       likewise; returns what was there
//
// and these static functions:
//
//   F16ToFloat(bits), FloatToF16(v), FloatToBf16(v)     rounding to nearest even
//   Exp2(v), Reciprocal(v), Sqrt(v)     within 2 ulps; subnormals may count as zero
//   Saturate(v)              v clamped to [0, 1], and 0 for a NaN
//   MinOrNan(a, b)           the smaller, or a NaN if either is one
//   Negate(v)                0 - v, so +0 for either zero; any NaN gives the bits 0x7fffffff
//   PopCount(bits), HighestBit(bits)    the latter of a uint32_t that is not 0
//   FloatsToE4m3fn(low, high)           optional: two of kernels/abi/base/fp8.h's FloatToFp8 at
//   once Discard(line)                       optional: 128 bytes whose contents are no longer
//   needed
//
// The build must make the division of floats correctly rounded.
//
// Every lane of a wave reaches each shuffle, ballot, Sum and SyncWave, and every thread
// of a block each Barrier.
//
// A *kernel* is the host side of one way to run an op, which a module wraps into
// an ExpertdKernel:
//
//   struct Kernel {
//     using Args = ExpertdRouteArgs;
//     static constexpr char kName[] = "portable.route_general";
//     static constexpr int kMinWidth = 32;     // Optional: narrower waves refuse the kernel.
//     static ExpertdCode Supports(const Args& args, ExpertdError* reason);   // Optional.
//     static uint64_t ScratchBytes(const Args& args);                        // Optional.
//     template <typename Launcher>
//     static void Launch(Launcher& launcher, const Args& args, void* scratch);
//   };
//
// A *Launcher* offers kWidth, compute_units(), and Run(blocks, body), which
// enqueues a grid and keeps the first error for the module to return.

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_BASE_WAVE_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_BASE_WAVE_H_

#include <cstdint>

#include "kernels/abi/base/support.h"
#include "kernels/abi/base/types.h"

#if defined(__CUDACC__) || defined(__HIP__)
#define EXPERTD_DEVICE __device__ __forceinline__
#define EXPERTD_DEVICE_CALL __device__ __noinline__
#else
#define EXPERTD_DEVICE inline __attribute__((always_inline))
#define EXPERTD_DEVICE_CALL __attribute__((noinline))
#endif

namespace expertd::portable {

// The local memory of a body that needs none.
struct NoLocal {};

template <typename Wave>
EXPERTD_DEVICE int WaveInBlock(const Wave& wave) {
  return wave.thread() / Wave::kWidth;
}

// The sum over each aligned run of kLanes lanes, with the same bits in all of them.
template <int kLanes, typename Wave, typename T>
EXPERTD_DEVICE T SumAcross(const Wave& wave, T value) {
#pragma unroll
  for (int mask = kLanes / 2; mask > 0; mask /= 2) value += wave.ShuffleXor(value, mask);
  return value;
}

template <typename Wave>
EXPERTD_DEVICE void Report(const Wave& wave, ExpertdStatusRecord* status, const BadIndex& bad) {
  if constexpr (requires { &Wave::RaiseFailureFlag; }) Wave::RaiseFailureFlag(*status);
  for (int word = 0; word < 4; ++word) wave.AtomicMin(&status->words[word], StatusWord(bad, word));
}

}  // namespace expertd::portable

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_BASE_WAVE_H_
