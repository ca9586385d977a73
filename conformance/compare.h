// The measures that results are held to. An error says where the two differ.

#ifndef EXPERTD_CONFORMANCE_COMPARE_H_
#define EXPERTD_CONFORMANCE_COMPARE_H_

#include "absl/status/status.h"
#include "kernels/abi/ops/route.h"
#include "kernels/reference/rows.h"

namespace expertd::conformance {

inline constexpr double kRoutingTolerance = 1e-5;
inline constexpr double kExpertsTolerance = 1e-2;
inline constexpr double kF32ExpertsTolerance = 1e-5;
// Of a kernel that quantises activations, against a reference that does.
inline constexpr double kQuantisingTolerance = 2e-2;
inline constexpr double kScoresTolerance = 1e-3;

// Of one dtype and shape.
absl::Status SameBits(const ExpertdTensor& actual, const ExpertdTensor& expected);

// The relative error of the whole is within `tolerance`, and no row hides in that mean. A
// row that is expected to be all NaN must be so, and is left out of the error.
absl::Status Near(const ExpertdTensor& actual, const ExpertdTensor& expected, double tolerance,
                  ops::TokenSubset tokens);

// Of the indexer's logits. Finite ones are near, as a whole and one by one; the rest, which
// are -inf or were not to be written, have the same bits.
absl::Status SameScores(const ExpertdTensor& actual, const ExpertdTensor& expected);

// Each element is an f32 sum that was rounded once, to actual's dtype.
absl::Status RoundedOnce(const ExpertdTensor& actual, const ExpertdTensor& expected,
                         ops::TokenSubset tokens);

// `actual` holds a kernel's outputs, and `expected` the inputs and the reference's outputs.
// Keys within a few ulps may go either way, unless their inputs are equal; the weights
// are those of the picks made.
absl::Status SameRouting(const ExpertdRouteArgs& actual, const ExpertdRouteArgs& expected);

}  // namespace expertd::conformance

#endif  // EXPERTD_CONFORMANCE_COMPARE_H_
