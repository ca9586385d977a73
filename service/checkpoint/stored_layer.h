// Finds a layer's tensors in a checkpoint, and checks them against its settings.

#ifndef EXPERTD_SERVICE_CHECKPOINT_STORED_LAYER_H_
#define EXPERTD_SERVICE_CHECKPOINT_STORED_LAYER_H_

#include <cstdint>
#include <map>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "service/checkpoint/files/safetensors.h"
#include "service/checkpoint/formats/served_expert.h"
#include "service/checkpoint/settings.h"

namespace expertd::service {

// Views of a layer where it lies in the files: in the shapes that the ops take, but of any float
// dtype, with any strides and at any alignment.
struct StoredLayer {
  StoredMatrix router;  // Of any number of rows, if it stays in the frontend.
  ExpertdTensor router_bias;
  ExpertdTensor router_norm;
  ExpertdTensor selection_bias;
  ExpertdTensor token_table;  // [vocabulary, K] i32 or i64, in a hashed layer
  ExpertdTensor expert_scale;
  StoredMatrix shared_gate;
  StoredMatrix latent_in;
  StoredMatrix latent_out;
  ExpertdTensor latent_norm;
  std::vector<StoredExpert> routed;
  std::vector<StoredExpert> shared;  // One or none.

  // All the bytes of the above, in the fingerprint's order. Stacked tensors are cut into their
  // matrices, so the list is the same whether experts are saved stacked or one by one.
  std::vector<std::string_view> pieces;
};

// A frontend's files need not have them. If they are ignored, each layer's `routed` is empty.
enum class RoutedExperts { kRequired, kIgnored };

// By layer number. Refuses a tensor that is missing or has the wrong shape or dtype, and one in
// an MoE block that the settings give no use: it would change the result. Reads no weights.
absl::StatusOr<std::map<int64_t, StoredLayer>> FindLayers(const MoeSettings& settings,
                                                          const StoredTensors& tensors,
                                                          RoutedExperts routed);

// The same for the layers of multi-token prediction, of which there must be one with experts.
// They are numbered on from the model's last layer.
absl::StatusOr<std::map<int64_t, StoredLayer>> FindMtpLayers(const MoeSettings& settings,
                                                             const StoredTensors& tensors,
                                                             RoutedExperts routed);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_CHECKPOINT_STORED_LAYER_H_
