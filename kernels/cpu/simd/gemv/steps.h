// What the GEMV kernels share. Each multiplies a few rows with some steps of an image's panel
// (kernels/abi/base/image.h) where they lie, and reorders the rows' inputs to suit the weights.

#ifndef EXPERTD_KERNELS_CPU_SIMD_GEMV_STEPS_H_
#define EXPERTD_KERNELS_CPU_SIMD_GEMV_STEPS_H_

#include "kernels/cpu/simd/base/vector.h"

namespace expertd::cpu {
namespace {

inline constexpr int kPlaceVectors = kPanelRows / kLanes;

// Of each 32 inputs, the i-th becomes the one that was kColumnOf(i)-th.
template <int (*kColumnOf)(int)>
void ReorderInputs(float* row, int64_t depth) {
  for (float* const end = row + depth; row < end; row += kHalfColumns) {
    float plain[kHalfColumns];
    std::memcpy(plain, row, sizeof plain);
#pragma GCC unroll 32
    for (int i = 0; i < kHalfColumns; ++i) row[i] = plain[kColumnOf(i)];
  }
}

template <int kBytes>
[[gnu::always_inline]] inline void PrefetchBytes(const char* from) {
#pragma GCC unroll 8
  for (int i = 0; i < kBytes; i += 64) __builtin_prefetch(from + i, /*rw=*/0, /*locality=*/2);
}

// Half a step of quantised weights. Making one prefetches later scales.
struct HalfStep {
  // `half` counts through all of the panel's steps.
  HalfStep(const GemvProduct& product, int64_t half)
      : weights(product.matrix.Panel(product.image, product.panel) +
                half * StepBytes(product.matrix.layout) / 2),
        record(product.matrix.Record(product.image, product.panel, half)),
        ahead(product.prefetch_end - weights > kGemvAhead ? weights + kGemvAhead : weights) {
    for (int i = 0; i < product.matrix.record_bytes; i += 64)
      PrefetchBytes<64>(record + kGemvRecordsAhead + i);
  }

  const char* const weights;
  const char* const record;
  const char* const ahead;  // As many bytes as it has itself should be prefetched from here.
};

// The first or the second half of a vector's 16-bit words, as f16.
template <int kHalf, int... kLane>
[[gnu::always_inline]] inline F32 WidenHalf(U32 v, std::integer_sequence<int, kLane...> /*lanes*/) {
  using Words = uint16_t __attribute__((vector_size(sizeof v)));
  return F16ToF32(__builtin_shufflevector(Words(v), Words(v), (kHalf * kLanes + kLane)...));
}

// Calls body.operator()<rows>(first) for tiles of up to kHeight rows that cover `count`.
template <int kHeight, typename Body>
[[gnu::always_inline]] inline void ForEachTile(int count, const Body& body, int first = 0) {
  for (; count - first >= kHeight; first += kHeight) body.template operator()<kHeight>(first);
  if constexpr (kHeight > 1) ForEachTile<kHeight - 1>(count, body, first);
}

}  // namespace
}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_SIMD_GEMV_STEPS_H_
