// Elements that move in one load or store.

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_BASE_PACK_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_BASE_PACK_H_

namespace expertd::portable {

template <typename T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Pack {
  T values[kCount];
};

}  // namespace expertd::portable

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_BASE_PACK_H_
