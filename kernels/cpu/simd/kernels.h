// The vector kernels, over the primitives of the including file: see baseline.h.

#ifndef EXPERTD_KERNELS_CPU_SIMD_KERNELS_H_
#define EXPERTD_KERNELS_CPU_SIMD_KERNELS_H_

#include "kernels/cpu/simd/gemv/bytes.h"
#include "kernels/cpu/simd/gemv/nibbles.h"
#include "kernels/cpu/simd/gemv/plain.h"
#include "kernels/cpu/simd/indexer/fp8.h"
#include "kernels/cpu/simd/indexer/score.h"
#include "kernels/cpu/simd/indexer/top_k.h"
#include "kernels/cpu/simd/moe/images.h"
#include "kernels/cpu/simd/moe/integer_panels.h"
#include "kernels/cpu/simd/moe/panels.h"
#include "kernels/cpu/simd/moe/quantised_panels.h"
#include "kernels/cpu/simd/moe/sum_rows.h"
#include "kernels/cpu/simd/project.h"
#include "kernels/cpu/simd/route.h"

namespace expertd::cpu {
namespace {

template <typename Codec>
struct QuantisedPanels {
  static constexpr PanelKernel kKernel = {Codec::kOperand, Codec::kLayout,
                                          MultiplyQuantisedPanels<Codec>, Codec::kBlock};
};

template <const PanelKernel& kPlain, typename Decoder, int kActivationBytes = 2>
constexpr PanelKernels kPanelKernels =
    MakePanelKernels<QuantisedPanels, Decoder, kActivationBytes>(kPlain);

// Null for 4-bit weights, unless the instruction set has `Dots`.
template <typename Dots = void>
const GemvKernel* FindGemv(const ExpertdExpertsSpec& spec) {
  switch (spec.format) {
    case EXPERTD_WEIGHTS_PLAIN:
      return spec.dtype == EXPERTD_BF16 ? &kPlainGemv<Bf16Words> : &kPlainGemv<F16Words>;
    case EXPERTD_WEIGHTS_FP8:
      return &kByteGemv<Fp8Bytes, Fp8Codec<NoDecoder>>;
    case EXPERTD_WEIGHTS_MXFP8:
      return &kByteGemv<Fp8Bytes, Mxfp8Codec<NoDecoder>>;
    case EXPERTD_WEIGHTS_INT8:
      return &kByteGemv<Int8Bytes, Int8Codec<NoDecoder, 2>>;
    case EXPERTD_WEIGHTS_MXFP4:
    case EXPERTD_WEIGHTS_INT4:
    case EXPERTD_WEIGHTS_NVFP4:
      if constexpr (!std::is_void_v<Dots>) return FindNibbleGemv<Dots>(spec);
  }
  return nullptr;
}

// An instruction set whose products are f32. It is a template so that a file which does not
// call it compiles none of this.
template <typename Decoder = F32Decoder>
constexpr Isa MakeIsa(const char* name,
                      const PanelKernels* bf16 = &kPanelKernels<kPlainKernel<WidenedBf16>, Decoder>,
                      const PanelKernels* f16 = &kPanelKernels<kPlainKernel<WidenedF16>, Decoder>) {
  static_assert(kLanes <= kMaxLanes);
  return {.name = name,
          .lanes = kLanes,
          .panel_columns = kPanelColumns,
          .bf16 = bf16,
          .f16 = f16,
          .f32 = &kPanelKernels<kPlainKernel<PlainF32>, Decoder, sizeof(float)>,
          .find_gemv = FindGemv<>,
          .sum_rows = SumRows,
          .multiply_image = MultiplyImage,
          .finish_image_row = FinishImageRow,
          .route = Route,
          .project = Project,
          .quantise = Quantise,
          .decode = Decode<typename Decoder::Product>,
          .score = ScoreTile<typename Decoder::Product>,
          .score_f32 = ScoreTile<Widened>,
          .top_k = TopK};
}

template <const PanelKernel& kPlain, typename Dots>
constexpr PanelKernels kKernelsWithDots = WithDotProducts<Dots>(kPanelKernels<kPlain, F32Decoder>);

// An instruction set that uses `Dots` for the formats that it takes, and f32 products for the rest.
template <typename Dots>
constexpr Isa MakeIsaWithDots(const char* name) {
  Isa isa = MakeIsa(name, &kKernelsWithDots<kPlainKernel<WidenedBf16>, Dots>,
                    &kKernelsWithDots<kPlainKernel<WidenedF16>, Dots>);
  isa.find_gemv = FindGemv<Dots>;
  return isa;
}

}  // namespace
}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_SIMD_KERNELS_H_
