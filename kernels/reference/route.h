// Route in float64. Its stages are public so that a test can tell a near tie from a fault.

#ifndef EXPERTD_KERNELS_REFERENCE_ROUTE_H_
#define EXPERTD_KERNELS_REFERENCE_ROUTE_H_

#include <cstdint>
#include <vector>

#include "kernels/abi/ops/route.h"
#include "kernels/reference/rows.h"

namespace expertd::ops {

void Reference(const ExpertdRouteArgs& args, TokenSubset tokens = {});

// One token. Keys are rounded to f32, since scores that saturate there do tie.
struct Scores {
  Row p;           // [E]
  Row keys;        // [E]
  Row group_keys;  // [n_group], empty without groups
  bool has_nan;    // A score was NaN before it became 0.
};

Scores Score(const ExpertdRouteArgs& args, const Row& logits);

// The positions of `keys` by key descending, position ascending, NaN last.
std::vector<int64_t> Rank(const Row& keys);

// The best `count` experts of the best groups.
std::vector<int64_t> Pick(const ExpertdRouteArgs& args, const Scores& scores, int64_t count);

// The weights of the routed `picks`, then of the shared slots.
Row Weigh(const ExpertdRouteArgs& args, const Scores& scores, const std::vector<int64_t>& picks);

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_REFERENCE_ROUTE_H_
