// FusedMoe in float64.

#ifndef EXPERTD_KERNELS_REFERENCE_FUSED_MOE_H_
#define EXPERTD_KERNELS_REFERENCE_FUSED_MOE_H_

#include <cstdint>
#include <vector>

#include "kernels/abi/module.h"
#include "kernels/abi/ops/fused_moe.h"
#include "kernels/reference/rows.h"

namespace expertd::ops {

struct HostExperts {
  ExpertdExpertsSpec spec;
  // One for each stored expert. Those that no computed token uses are not read.
  std::vector<ExpertdExpertSource> sources;
  // As an ExpertdKernel that says so. It changes nothing if no such kernel takes the weights.
  ExpertdQuantising quantising = EXPERTD_QUANTISES_NOTHING;
};

// `experts` takes the place of args.experts. Only the rows of `tokens`, in each
// segment, are read and written.
void Reference(const ExpertdFusedMoeArgs& args, const HostExperts& experts,
               TokenSubset tokens = {});

struct Slot {
  int64_t row;
  int64_t expert;  // Among those stored.
  double weight;
};

// For each row of `x`, the weighted sum of its slots' experts.
std::vector<Row> MixExperts(const HostExperts& experts, const std::vector<Row>& x,
                            const std::vector<Slot>& slots, bool weight_on_input);

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_REFERENCE_FUSED_MOE_H_
