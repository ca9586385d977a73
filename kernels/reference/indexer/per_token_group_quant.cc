#include "kernels/reference/indexer/indexer.h"

#include "kernels/ops/tensor.h"
#include "kernels/reference/fp8.h"

namespace expertd::ops {

void Reference(const ExpertdPerTokenGroupQuantArgs& args) {
  const Quantizer quantizer = {args.values.dtype, args.epsilon, args.ue8m0 != 0};
  for (int64_t t = 0; t < args.x.shape[0]; ++t) {
    const Row x = LoadRow(Select(args.x, t));
    for (int64_t g = 0; g < args.x.shape[1] / args.group_size; ++g) {
      const int64_t first = g * args.group_size;
      auto* const bytes = static_cast<uint8_t*>(Address(args.values, {t, first}));
      const float scale = quantizer.Quantize(&x[first], args.group_size, bytes);
      StoreFloat(args.scales, args.transposed_scales ? Dims({g, t}) : Dims({t, g}), scale);
    }
  }
}

}  // namespace expertd::ops
