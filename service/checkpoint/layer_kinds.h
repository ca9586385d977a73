// Which of a model's layers have experts, by its family's rule.

#ifndef EXPERTD_SERVICE_CHECKPOINT_LAYER_KINDS_H_
#define EXPERTD_SERVICE_CHECKPOINT_LAYER_KINDS_H_

#include <vector>

#include "service/checkpoint/family.h"
#include "service/checkpoint/files/config.h"

namespace expertd::service {

enum class LayerKind {
  kDense,
  kScored,  // It picks the experts with the best scores.
  kHashed,  // It looks its experts up by the token's id.
};

// One for each layer. Faults are kept in the config's status.
std::vector<LayerKind> ReadLayerKinds(Config& config, const Family& family);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_CHECKPOINT_LAYER_KINDS_H_
