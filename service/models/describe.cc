#include <set>
#include <string>

#include "kernels/ops/tensor.h"
#include "service/base/status.h"
#include "service/checkpoint/checkpoint.h"
#include "service/checkpoint/files/json.h"
#include "service/models/model.h"

namespace expertd::service {

absl::StatusOr<std::string> DescribeModel(const std::string& dir, const ModelOptions& options) {
  EXPERTD_ASSIGN_OR_RETURN(const Checkpoint checkpoint,
                           Checkpoint::Open(dir, options.dtype, options.shard));
  const MoeSettings& settings = checkpoint.settings();
  Json description;
  description["name"] = options.name.empty() ? checkpoint.name() : options.name;
  description["family"] = settings.model_type;
  EXPERTD_ASSIGN_OR_RETURN(description["fingerprint"], checkpoint.Fingerprint());
  description["dtype"] = std::string(ops::DTypeName(checkpoint.dtype()));
  description["bytes"] = checkpoint.Bytes();
  description["hidden"] = settings.hidden;
  description["latent"] = settings.latent;
  description["intermediate"] = settings.intermediate;
  description["shared_intermediate"] = settings.shared_intermediate;
  description["experts"] = settings.experts;
  description["top_k"] = settings.top_k;
  std::set<std::string> formats, shared_formats;
  for (const auto& [number, layer] : checkpoint.layers()) {
    description["layers"].push_back(number);
    formats.insert(EncodingText(layer.routed.front().up.encoding));
    for (const StoredExpert& shared : layer.shared) {
      shared_formats.insert(EncodingText(shared.up.encoding));
    }
  }
  description["formats"] = formats;
  description["shared_formats"] = shared_formats;
  return description.dump(2, ' ', false, Json::error_handler_t::replace);
}

}  // namespace expertd::service
