// The Wave of kernels/gpu/portable/base/wave.h, on a wavefront. It uses the compiler's own
// functions, which unlike HIP's are the same in every ROCm release.

#ifndef EXPERTD_KERNELS_GPU_HIP_WAVE_H_
#define EXPERTD_KERNELS_GPU_HIP_WAVE_H_

#include <cstdint>

#include "kernels/gpu/hip/prelude.h"
#include "kernels/gpu/portable/base/software_wave.h"

namespace expertd::hip {

// A grid may be launched in parts.
struct GridPart {
  int32_t first_block;
  int32_t blocks;  // Of the whole.
};

template <int kLanes>
struct Wave : portable::SoftwareWave {
  static constexpr int kWidth = kLanes;

  GridPart part;

  EXPERTD_DEVICE int thread() const { return __builtin_amdgcn_workitem_id_x(); }
  EXPERTD_DEVICE int lane() const { return thread() % kWidth; }
  EXPERTD_DEVICE int block() const { return part.first_block + __builtin_amdgcn_workgroup_id_x(); }
  EXPERTD_DEVICE int blocks() const { return part.blocks; }

  template <typename T>
  EXPERTD_DEVICE T Shuffle(T value, int from) const {
    const int bits = __builtin_amdgcn_ds_bpermute(4 * from, __builtin_bit_cast(int, value));
    return __builtin_bit_cast(T, bits);
  }
  template <typename T>
  EXPERTD_DEVICE T ShuffleXor(T value, int mask) const {
    return Shuffle(value, lane() ^ mask);
  }
  EXPERTD_DEVICE uint64_t Ballot(bool predicate) const {
#if EXPERTD_HIP_WIDTH == 64
    return __builtin_amdgcn_ballot_w64(predicate);
#else
    return __builtin_amdgcn_ballot_w32(predicate);
#endif
  }
  EXPERTD_DEVICE int32_t Sum(int32_t value) const {
    return portable::SumAcross<kWidth>(*this, value);
  }

  EXPERTD_DEVICE void SyncWave() const {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
  }
  EXPERTD_DEVICE void Barrier() const {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
  }

  EXPERTD_DEVICE int32_t AtomicAdd(int32_t* at, int32_t value) const {
    return __hip_atomic_fetch_add(at, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
  }
  EXPERTD_DEVICE void AtomicMin(uint64_t* at, uint64_t value) const {
    __hip_atomic_fetch_min(at, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
  }
  EXPERTD_DEVICE uint64_t AtomicCompareExchange(uint64_t* at, uint64_t expected,
                                                uint64_t value) const {
    __hip_atomic_compare_exchange_strong(at, &expected, value, __ATOMIC_RELAXED, __ATOMIC_RELAXED,
                                         __HIP_MEMORY_SCOPE_AGENT);
    return expected;
  }

  EXPERTD_DEVICE static float F16ToFloat(uint16_t bits) {
    return __builtin_bit_cast(_Float16, bits);
  }
  EXPERTD_DEVICE static uint16_t FloatToF16(float value) {
    return __builtin_bit_cast(uint16_t, static_cast<_Float16>(value));
  }
  // One instruction each, within an ulp; subnormals count as zero.
  EXPERTD_DEVICE static float Exp2(float value) { return __builtin_amdgcn_exp2f(value); }
  EXPERTD_DEVICE static float Reciprocal(float value) { return __builtin_amdgcn_rcpf(value); }
  EXPERTD_DEVICE static float Sqrt(float value) { return __builtin_amdgcn_sqrtf(value); }
  EXPERTD_DEVICE static int PopCount(uint64_t bits) { return __builtin_popcountll(bits); }
  EXPERTD_DEVICE static int HighestBit(uint32_t bits) { return 31 - __builtin_clz(bits); }
};

}  // namespace expertd::hip

#endif  // EXPERTD_KERNELS_GPU_HIP_WAVE_H_
