#include "kernels/cpu/runtime/ops.h"
#include "kernels/cpu/runtime/tensor.h"

namespace expertd::cpu {

uint64_t ScratchBytes(const Device&, const ExpertdPerTokenGroupQuantArgs&) { return 0; }

void Run(Device& device, const ExpertdPerTokenGroupQuantArgs& args, void* /*scratch*/) {
  const Fp8Rule rule = {args.values.dtype, args.epsilon, args.ue8m0 != 0};
  const int64_t groups = args.x.shape[1] / args.group_size;
  device.pool.ForEachRow(args.x.shape[0], args.x.shape[1] * 8, [&](int64_t t) {
    for (int64_t g = 0; g < groups; ++g) {
      const int64_t first = g * args.group_size;
      const FloatGroup group = {Row(args.x, t) + first * ElementBytes(args.x.dtype), args.x.dtype,
                                args.group_size};
      float* const scale =
          args.transposed_scales ? Row<float>(args.scales, g) + t : Row<float>(args.scales, t) + g;
      *scale = device.isa.quantise(group, rule, Row<uint8_t>(args.values, t) + first);
    }
  });
}

}  // namespace expertd::cpu
