#include "kernels/ops/routing/project.h"

#include "kernels/ops/checker.h"

namespace expertd::ops {

absl::Status Check(const ExpertdProjectArgs& args) {
  Checker check;
  const int64_t tokens = args.x.shape[0];
  const int64_t outputs = args.weight.shape[0];
  check.Input("x", args.x, kFloats, {kAny, kAny});
  check.TokenRows("x", args.x);
  check.Input("weight", args.weight, {args.x.dtype, EXPERTD_F32}, {kAny, args.x.shape[1]});
  check.Size("weight", outputs, "rows", 1, kMaxWidth);
  check.OptionalInput("bias", args.bias, {EXPERTD_F32}, {outputs});
  check.OptionalInput("addend", args.addend, {EXPERTD_F32}, {tokens, outputs});
  check.Output("out", args.out, {args.x.dtype, EXPERTD_F32}, {tokens, outputs});
  check.Finite("rms_epsilon", args.rms_epsilon);
  check.Require(args.rms_epsilon >= 0, "rms_epsilon is ", args.rms_epsilon,
                ", but must not be negative");
  return check.status();
}

}  // namespace expertd::ops
