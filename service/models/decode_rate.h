// Predicts how fast a model's MoE layers decode one stream. docs/placement.md has the arithmetic.

#ifndef EXPERTD_SERVICE_MODELS_DECODE_RATE_H_
#define EXPERTD_SERVICE_MODELS_DECODE_RATE_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "service/models/assumptions.h"
#include "service/models/planner.h"

namespace expertd::service {

struct DecodeRate {
  double tokens_per_s = 0;
  double gpu_bytes = 0;           // That a token reads from GPUs' memory.
  double host_bytes = 0;          // That it reads from host memory, by the CPU or over the link.
  std::vector<double> hit_rates;  // Of the layout's caches.
};

// `stream_tokens` is as in ModelOptions.
DecodeRate PredictDecode(const Checkpoint& checkpoint, const Layout& layout,
                         std::optional<int64_t> stream_tokens, const AssumedRates& rates);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_MODELS_DECODE_RATE_H_
