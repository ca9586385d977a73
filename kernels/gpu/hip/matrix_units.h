// AMD's matrix instructions, as units of kernels/gpu/common/kernel_table.h. For any other target
// their kernels trap, and device.cc never offers them there.

#ifndef EXPERTD_KERNELS_GPU_HIP_MATRIX_UNITS_H_
#define EXPERTD_KERNELS_GPU_HIP_MATRIX_UNITS_H_

#include "kernels/gpu/hip/matrix_product.h"
#include "kernels/gpu/hip/wave.h"

namespace expertd::hip {

template <typename T, int kCount>
using Vector = T __attribute__((ext_vector_type(kCount)));

// The same registers, as an instruction's operand.
template <typename T, typename From>
EXPERTD_DEVICE auto VectorOf(const From& from) {
  return __builtin_bit_cast(Vector<T, sizeof(From) / sizeof(T)>, from);
}

struct Mfma : MfmaLayout {
  static constexpr char kModule[] = "hip";
  using Product = MatrixProduct<Mfma>;

  EXPERTD_DEVICE static Sums MultiplyAdd(const Wave<kWidth>& /*wave*/,
                                         [[maybe_unused]] ExpertdDType dtype,
                                         [[maybe_unused]] Operand a, [[maybe_unused]] Operand b,
                                         [[maybe_unused]] Sums c) {
#if defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__)
    return __builtin_bit_cast(
        Sums, dtype == EXPERTD_BF16
                  ? __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(
                        VectorOf<short>(a), VectorOf<short>(b), VectorOf<float>(c), 0, 0, 0)
                  : __builtin_amdgcn_mfma_f32_16x16x16f16(
                        VectorOf<_Float16>(a), VectorOf<_Float16>(b), VectorOf<float>(c), 0, 0, 0));
#else
    __builtin_trap();
#endif
  }
};

struct Wmma : WmmaLayout {
  static constexpr char kModule[] = "hip";
  using Product = MatrixProduct<Wmma>;

  EXPERTD_DEVICE static Sums MultiplyAdd(const Wave<kWidth>& /*wave*/,
                                         [[maybe_unused]] ExpertdDType dtype,
                                         [[maybe_unused]] Operand a, [[maybe_unused]] Operand b,
                                         [[maybe_unused]] Sums c) {
#ifdef __GFX11__
    return __builtin_bit_cast(
        Sums, dtype == EXPERTD_BF16
                  ? __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(
                        VectorOf<short>(a), VectorOf<short>(b), VectorOf<float>(c))
                  : __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(
                        VectorOf<_Float16>(a), VectorOf<_Float16>(b), VectorOf<float>(c)));
#else
    __builtin_trap();
#endif
  }
};

}  // namespace expertd::hip

#endif  // EXPERTD_KERNELS_GPU_HIP_MATRIX_UNITS_H_
