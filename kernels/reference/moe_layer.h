// MoeLayer in float64, with nothing rounded between its stages.

#ifndef EXPERTD_KERNELS_REFERENCE_MOE_LAYER_H_
#define EXPERTD_KERNELS_REFERENCE_MOE_LAYER_H_

#include <vector>

#include "kernels/layer/moe_layer.h"
#include "kernels/reference/rows.h"

namespace expertd::ops {

struct HostLayer {
  Layer layer;  // Its tensors lie in host memory; its handles and constants are not read.
  std::vector<ExpertdExpertSource> routed;
  std::vector<ExpertdExpertSource> shared;                   // One or none.
  ExpertdQuantising quantising = EXPERTD_QUANTISES_NOTHING;  // As in HostExperts.
};

// Only the rows of `tokens` are read and written.
void Reference(const HostLayer& host, const MoeLayerArgs& args, TokenSubset tokens = {});

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_REFERENCE_MOE_LAYER_H_
