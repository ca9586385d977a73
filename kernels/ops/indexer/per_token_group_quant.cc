#include "kernels/ops/indexer/per_token_group_quant.h"

#include <utility>

#include "kernels/ops/checker.h"

namespace expertd::ops {
namespace {

// Keeps every scale a normal number.
constexpr float kLeastEpsilon = 1e-30F;

}  // namespace

absl::Status Check(const ExpertdPerTokenGroupQuantArgs& args) {
  Checker check;
  check.Input("x", args.x, kFloats, {kAny, kAny});
  check.TokenRows("x", args.x);
  check.Range("group_size", args.group_size, 1, kMaxQuantGroup);
  check.Finite("epsilon", args.epsilon);
  check.Require(args.epsilon >= kLeastEpsilon, "epsilon is ", args.epsilon,
                ", but must be at least ", kLeastEpsilon);
  if (!check.ok()) return check.status();

  const int64_t columns = args.x.shape[1];
  check.Require(columns % args.group_size == 0, "group_size is ", args.group_size,
                ", which does not divide the ", columns, " columns of x");
  check.Output("values", args.values, kFp8s, Shape(args.x));
  int64_t shape[] = {args.x.shape[0], columns / args.group_size};
  if (args.transposed_scales) std::swap(shape[0], shape[1]);
  check.Output("scales", args.scales, {EXPERTD_F32}, shape);
  return check.status();
}

}  // namespace expertd::ops
