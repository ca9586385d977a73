// The tensor-core and copy instructions that every supported GPU has.

#ifndef EXPERTD_KERNELS_GPU_CUDA_PTX_MMA_CUH_
#define EXPERTD_KERNELS_GPU_CUDA_PTX_MMA_CUH_

#include <cstdint>

#include "kernels/abi/base/types.h"
#include "kernels/gpu/portable/base/wave.h"

namespace expertd::cuda {

// sum [16, 8] += a [16, 16] * b [16, 8]. Lane 4g + t holds, of `sum`, columns 2t and
// 2t + 1 of row g and then of row g + 8.
template <ExpertdDType kDType>
EXPERTD_DEVICE void Mma(float (&sum)[4], const uint4& a, uint32_t b0, uint32_t b1) {
#define EXPERTD_MMA(type)                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])               \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
  if constexpr (kDType == EXPERTD_BF16) {
    EXPERTD_MMA("bf16");
  } else {
    EXPERTD_MMA("f16");
  }
#undef EXPERTD_MMA
}

// The same for e4m3fn, with 32 values in a row. Lane 4g + t holds, of `a`, bytes 4t to 4t + 3 of
// rows g and g + 8, and then those 16 further. It needs sm_89, and CUDA 12.4.
EXPERTD_DEVICE void MmaFp8(float (&sum)[4], const uint4& a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// Two floats rounded to kDType, the first in the low half.
template <ExpertdDType kDType>
EXPERTD_DEVICE uint32_t PackPair(float low, float high) {
  uint32_t bits;
  if constexpr (kDType == EXPERTD_BF16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  }
  return bits;
}

EXPERTD_DEVICE uint32_t SharedAddress(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

EXPERTD_DEVICE float LoadShared(uint32_t address) {
  float value;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(address) : "memory");
  return value;
}

template <typename T>
EXPERTD_DEVICE T* SharedPointer(uint32_t address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

// Four 8 x 8 matrices; lane 8i + r gives the address of row r of matrix i.
EXPERTD_DEVICE uint4 LoadMatrices(uint32_t address) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(address)
               : "memory");
  return m;
}

// Starts a copy of 16 bytes to shared memory, of which all past `bytes` are zero.
EXPERTD_DEVICE void CopyAsync(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes)
               : "memory");
}

EXPERTD_DEVICE void CopyWordAsync(uint32_t to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

// What is read only once should leave the L2 cache first, so that intermediate results stay.
EXPERTD_DEVICE uint64_t CachePolicy(bool read_once) {
  uint64_t policy;
  if (read_once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  return policy;
}

// ptxas 13.0 makes an illegal instruction of the copy below if it splits `to` into a uniform
// and a varying part. It cannot split what this returns, though constants may be added.
EXPERTD_DEVICE uint32_t Indivisible(uint32_t shared_address) {
  return min(shared_address, uint32_t{INT32_MAX});
}

EXPERTD_DEVICE void CopyAsyncWithPolicy(uint32_t to, const void* from, uint64_t cache_policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "l"(cache_policy)
               : "memory");
}

EXPERTD_DEVICE void PrefetchLine(const void* from) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(from));
}

EXPERTD_DEVICE void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPendingGroups>
EXPERTD_DEVICE void AwaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPendingGroups) : "memory");
}

}  // namespace expertd::cuda

#endif  // EXPERTD_KERNELS_GPU_CUDA_PTX_MMA_CUH_
