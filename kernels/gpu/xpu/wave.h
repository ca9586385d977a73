// The Wave of kernels/gpu/portable/base/wave.h, on a SYCL sub-group.

#ifndef EXPERTD_KERNELS_GPU_XPU_WAVE_H_
#define EXPERTD_KERNELS_GPU_XPU_WAVE_H_

#include <cstdint>
#include <sycl/sycl.hpp>

#include "kernels/gpu/portable/base/software_wave.h"

namespace expertd::xpu {

// SYCL's own conversion to bf16 links a device library that crashes its persistent cache in 2025.3.
template <int kLanes>
class Wave : public portable::SoftwareWave {
 public:
  static constexpr int kWidth = kLanes;

  explicit Wave(sycl::nd_item<1> item) : item_(item) {}

  sycl::sub_group group() const { return item_.get_sub_group(); }

  int thread() const { return item_.get_local_linear_id(); }
  int lane() const { return item_.get_sub_group().get_local_linear_id(); }
  int block() const { return item_.get_group_linear_id(); }
  int blocks() const { return item_.get_group_range(0); }

  template <typename T>
  T Shuffle(T value, int from) const {
    return sycl::select_from_group(item_.get_sub_group(), value, from);
  }

  template <typename T>
  T ShuffleXor(T value, int mask) const {
    return Shuffle(value, lane() ^ mask);
  }

  uint64_t Ballot(bool predicate) const {
    return sycl::reduce_over_group(item_.get_sub_group(), uint64_t{predicate} << lane(),
                                   sycl::plus<uint64_t>());
  }

  int32_t Sum(int32_t value) const {
    return sycl::reduce_over_group(item_.get_sub_group(), value, sycl::plus<int32_t>());
  }

  void SyncWave() const { sycl::group_barrier(item_.get_sub_group()); }
  void Barrier() const { sycl::group_barrier(item_.get_group()); }

  int32_t AtomicAdd(int32_t* to, int32_t value) const {
    return Atomic<int32_t>(*to).fetch_add(value);
  }
  void AtomicMin(uint64_t* to, uint64_t value) const { Atomic<uint64_t>(*to).fetch_min(value); }
  uint64_t AtomicCompareExchange(uint64_t* to, uint64_t expected, uint64_t value) const {
    Atomic<uint64_t>(*to).compare_exchange_strong(expected, value);
    return expected;
  }

  static float F16ToFloat(uint16_t bits) { return sycl::bit_cast<sycl::half>(bits); }
  static uint16_t FloatToF16(float value) { return sycl::bit_cast<uint16_t>(sycl::half(value)); }
  static float Exp2(float value) { return sycl::exp2(value); }
  static float Reciprocal(float value) { return 1.0f / value; }
  static float Sqrt(float value) { return sycl::sqrt(value); }
  static int PopCount(uint64_t bits) { return sycl::popcount(bits); }
  static int HighestBit(uint32_t bits) { return 31 - sycl::clz(bits); }

 private:
  template <typename T>
  using Atomic = sycl::atomic_ref<T, sycl::memory_order::relaxed, sycl::memory_scope::device>;

  sycl::nd_item<1> item_;
};

}  // namespace expertd::xpu

#endif  // EXPERTD_KERNELS_GPU_XPU_WAVE_H_
