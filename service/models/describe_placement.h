// The "placement" of --describe: where the daemon would put models, and how fast they would decode.

#ifndef EXPERTD_SERVICE_MODELS_DESCRIBE_PLACEMENT_H_
#define EXPERTD_SERVICE_MODELS_DESCRIBE_PLACEMENT_H_

#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "service/checkpoint/files/json.h"
#include "service/models/model.h"

namespace expertd::service {

// One for each model, as docs/models.md lists the keys. If the daemon would refuse the models, or
// `machine` is an error, each gives the cause.
std::vector<Json> DescribePlacements(absl::Span<OpenedModel> models, const ModelOptions& options,
                                     const absl::StatusOr<Machine>& machine);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_MODELS_DESCRIBE_PLACEMENT_H_
