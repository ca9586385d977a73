// AMD's and NVIDIA's matrix instructions as their ISA guides describe them, made of shuffles, so
// that the kernels around them can run on a CPU.

#ifndef EXPERTD_TESTS_LANES_MATRIX_MODELS_H_
#define EXPERTD_TESTS_LANES_MATRIX_MODELS_H_

#include "kernels/gpu/hip/matrix_product.h"

namespace expertd::lanes {

// `sum` plus the products of the halves of two registers, each from the lane named.
template <typename Wave>
EXPERTD_DEVICE float AddPair(const Wave& wave, ExpertdDType dtype, float sum, uint32_t a,
                             int a_lane, uint32_t b, int b_lane) {
  a = wave.Shuffle(a, a_lane);
  b = wave.Shuffle(b, b_lane);
  return sum + portable::Widen<Wave>(a, dtype) * portable::Widen<Wave>(b, dtype) +
         portable::Widen<Wave>(a >> 16, dtype) * portable::Widen<Wave>(b >> 16, dtype);
}

// A[i][k] is item k % 4 of lane 16 * (k / 4) + i, and B[k][j] that of lane 16 * (k / 4) + j.
// D[i][j] is register i % 4 of lane 16 * (i / 4) + j.
struct MfmaModel : hip::MfmaLayout {
  static constexpr char kModule[] = "model";
  using Product = hip::MatrixProduct<MfmaModel>;

  template <typename Wave>
  EXPERTD_DEVICE static Sums MultiplyAdd(const Wave& wave, ExpertdDType dtype, Operand a, Operand b,
                                         Sums d) {
    const int j = wave.lane() % 16;
#pragma nounroll
    for (int k = 0; k < 16; k += 2) {
      const uint32_t from_a = a.values[k % 4 / 2], from_b = b.values[k % 4 / 2];
      for (int r = 0; r < 4; ++r) {
        const int i = 4 * (wave.lane() / 16) + r;
        d.values[r] =
            AddPair(wave, dtype, d.values[r], from_a, 16 * (k / 4) + i, from_b, 16 * (k / 4) + j);
      }
    }
    return d;
  }
};

// A[i][k] is item k of lanes i and 16 + i, and B[k][j] that of lanes j and 16 + j.
// D[i][j] is register i / 2 of lane 16 * (i % 2) + j.
struct WmmaModel : hip::WmmaLayout {
  static constexpr char kModule[] = "model";
  using Product = hip::MatrixProduct<WmmaModel>;

  template <typename Wave>
  EXPERTD_DEVICE static Sums MultiplyAdd(const Wave& wave, ExpertdDType dtype, Operand a, Operand b,
                                         Sums d) {
    const int half = wave.lane() / 16;
#pragma nounroll
    for (int k = 0; k < 16; k += 2) {
      const uint32_t from_a = a.values[k / 2], from_b = b.values[k / 2];
      for (int r = 0; r < 8; ++r) {
        d.values[r] = AddPair(wave, dtype, d.values[r], from_a, 16 * half + 2 * r + half, from_b,
                              wave.lane());
      }
    }
    return d;
  }
};

// NVIDIA's m16n8k16. With t = k % 8 / 2, A[i][k] is in register 2 * (k / 8) + i / 8 of lane
// 4 * (i % 8) + t, and B[k][j] in register k / 8 of lane 4j + t. D[i][j] is register
// 2 * (i / 8) + j % 2 of lane 4 * (i % 8) + j / 2.
struct MmaModel {
  template <ExpertdDType kDType, typename Wave>
  EXPERTD_DEVICE static void Add(const Wave& wave, float (&d)[4], portable::Words<4> a,
                                 portable::Words<2> b) {
#pragma nounroll
    for (int term = 0; term < 32; ++term) {
      const int r = term % 4, k = term / 4 * 2, t = k % 8 / 2;
      const int j = wave.lane() % 4 * 2 + r % 2;
      d[r] = AddPair(wave, kDType, d[r], a.values[2 * (k / 8) + r / 2], wave.lane() / 4 * 4 + t,
                     b.values[k / 8], 4 * j + t);
    }
  }
};

// For the self-check to catch: it looks for the sums where RDNA 4 has them.
struct MisreadModel : WmmaModel {
  static constexpr char kName[] = "misread";
  using Product = hip::MatrixProduct<MisreadModel>;

  EXPERTD_DEVICE static int RowOfSum(int lane, int i) { return lane / 16 * 8 + i; }
};

}  // namespace expertd::lanes

#endif  // EXPERTD_TESTS_LANES_MATRIX_MODELS_H_
