// The metrics of expert caches. docs/daemon.md lists them.

#ifndef EXPERTD_SERVICE_OBSERVE_CACHE_METRICS_H_
#define EXPERTD_SERVICE_OBSERVE_CACHE_METRICS_H_

#include <vector>

#include "absl/types/span.h"
#include "service/observe/metrics.h"

namespace expertd::service {

struct Model;

// Of the models' caches, as they are now. Samples of one name come together.
std::vector<Sample> ReadCacheMetrics(absl::Span<const Model* const> models, bool label_models);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_OBSERVE_CACHE_METRICS_H_
