// How many of each layer's experts each of several GPUs takes. It touches no device.

#ifndef EXPERTD_SERVICE_PLACEMENT_SPREAD_H_
#define EXPERTD_SERVICE_PLACEMENT_SPREAD_H_

#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/types/span.h"
#include "service/checkpoint/shard.h"
#include "service/device/gpu_rates.h"

namespace expertd::service {

struct Card {
  int64_t most = 0;  // Of each layer's experts.
  double held = 0;   // For how many of each layer's experts it has room. It caches any more.
  GpuRates rates;
};

// The range of each card, which may be empty. Together they are `shard`'s part of `experts`. None
// if the cards cannot take them all.
//
// Cards that are alike get what Shard::Part gives them, so that ranks can name their shares.
// Otherwise the slowest card's predicted time is made as short as it can be. `hit_rate` is for the
// share of a card's experts that have slots.
std::vector<ExpertRange> DealExperts(int64_t experts, Shard shard, absl::Span<const Card> measured,
                                     absl::FunctionRef<double(double)> hit_rate);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_PLACEMENT_SPREAD_H_
