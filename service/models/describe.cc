#include <set>
#include <string>

#include "kernels/ops/tensor.h"
#include "service/base/status.h"
#include "service/checkpoint/checkpoint.h"
#include "service/checkpoint/files/json.h"
#include "service/models/describe_placement.h"
#include "service/models/model.h"

namespace expertd::service {
namespace {

absl::StatusOr<Json> Description(const OpenedModel& model) {
  const Checkpoint& checkpoint = *model.checkpoint;
  const MoeSettings& settings = checkpoint.settings();
  Json description;
  description["name"] = model.name;
  description["family"] = settings.model_type;
  EXPERTD_ASSIGN_OR_RETURN(description["fingerprint"], checkpoint.Fingerprint());
  description["router_fingerprint"] = checkpoint.router_fingerprint();
  description["dtype"] = std::string(ops::DTypeName(checkpoint.dtype()));
  description["bytes"] = checkpoint.Bytes();
  description["dense_bytes"] = checkpoint.dense_bytes();
  description["hidden"] = settings.hidden;
  description["latent"] = settings.latent;
  description["intermediate"] = settings.intermediate;
  description["shared_intermediate"] = settings.shared_intermediate;
  description["experts"] = settings.experts;
  description["top_k"] = settings.top_k;
  std::set<std::string> formats, shared_formats;
  for (const auto& [number, layer] : checkpoint.layers()) {
    description["layers"].push_back(number);
    formats.insert(EncodingText(layer.routed.front().served));
    for (const StoredExpert& shared : layer.shared) {
      shared_formats.insert(EncodingText(shared.served));
    }
  }
  description["formats"] = formats;
  description["shared_formats"] = shared_formats;
  return description;
}

std::string OneOrArray(const Json& all) {
  return (all.size() == 1 ? all[0] : all).dump(2, ' ', false, Json::error_handler_t::replace);
}

}  // namespace

absl::StatusOr<std::string> DescribeModels(
    absl::Span<const ModelSource> sources, const ModelOptions& options,
    const std::function<absl::StatusOr<Machine>()>& open_machine) {
  EXPERTD_ASSIGN_OR_RETURN(std::vector<OpenedModel> models, OpenModels(sources, options));
  std::vector<Json> placements(models.size());
  if (open_machine)
    placements = DescribePlacements(absl::MakeSpan(models), options, open_machine());
  Json all = Json::array();
  for (size_t i = 0; i < models.size(); ++i) {
    EXPERTD_ASSIGN_OR_RETURN(all.emplace_back(), Description(models[i]));
    all.back()["placement"] = std::move(placements[i]);
  }
  return OneOrArray(all);
}

absl::StatusOr<std::string> DescribeRouters(absl::Span<const ModelSource> sources) {
  Json all = Json::array();
  for (const ModelSource& source : sources) {
    EXPERTD_ASSIGN_OR_RETURN(all.emplace_back()["router_fingerprint"],
                             Checkpoint::ReadRouterFingerprint(source.dir, source.mtp));
  }
  return OneOrArray(all);
}

}  // namespace expertd::service
