#include "service/models/layer_costs.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/abi/base/image.h"
#include "service/base/status.h"
#include "service/models/gpu_layer.h"

namespace expertd::service {
namespace {

// A model's layers differ in size only by their formats, and by a table of token ids.
std::string SizeKindOf(const LayerShare& share) {
  const StoredLayer& layer = share.stored();
  return absl::StrCat(share.model, ";", share.experts.count, ";",
                      EncodingText(layer.routed.front().served), ";",
                      layer.shared.empty() ? "" : EncodingText(layer.shared.front().served), ";",
                      layer.router.values.dtype, ";", layer.token_table.dtype);
}

// A cache runs all its layers by one spec, and some models vary even the activation by layer.
std::string CacheKindOf(const LayerShare& share) {
  const ExpertdExpertsSpec spec = share.spec();
  const auto [kind, limit, alpha, beta, lambda] = spec.activation;
  return absl::StrFormat("%d: %d+%d %d %d %d %d %d, %d %dx%d %d %d, %d %a %a %a %a", share.model,
                         share.experts.first, spec.experts, spec.hidden, spec.intermediate,
                         spec.dtype, spec.gated, spec.biased, spec.format, spec.group_rows,
                         spec.group_columns, spec.zero_points, spec.act_order, kind, limit, alpha,
                         beta, lambda);
}

}  // namespace

absl::StatusOr<Cost> LayerCosts::OnGpu(const LayerShare& share, Device& gpu, bool cached) {
  const std::tuple key(&gpu, SizeKindOf(share), cached);
  if (!costs_.contains(key)) {
    const GpuLayerOptions layer = {share.experts, options_.mappable && gpu.shares(), cached};
    EXPERTD_ASSIGN_OR_RETURN(const Cost cost, GpuLayerCost(*share.checkpoint, share.stored(), gpu,
                                                           layer, options_.reserve_tokens));
    costs_[key] = cost;
  }
  Cost cost = costs_[key];
  if (share.leads > 0) {
    cost.workspace =
        gpu.Footprint(cost.workspace + SpreadStages::LeadBytes(share.leads, options_.reserve_tokens,
                                                               share.spec().hidden));
  }
  return cost;
}

absl::StatusOr<CachedCost> LayerCosts::Cached(const LayerShare& share, Device& gpu) {
  EXPERTD_ASSIGN_OR_RETURN(const Cost on_gpu, OnGpu(share, gpu, /*cached=*/true));
  const size_t cache = caches_.try_emplace(CacheKindOf(share), caches_.size()).first->second;
  return CachedCost{on_gpu, ImageBytes(share.spec()), share.experts.count, cache};
}

absl::StatusOr<Cost> LayerCosts::Resident(const LayerShare& share, Device& device, uint64_t room) {
  const Checkpoint& checkpoint = *share.checkpoint;
  const uint64_t unpadded = checkpoint.LayerBytes(share.stored(), share.experts);
  if (unpadded > room) return Cost{unpadded};
  if (!device.is_host()) return OnGpu(share, device, /*cached=*/false);
  if (share.experts != checkpoint.held()) return Cost{unpadded};  // It never lies there.
  const std::tuple key(&device, SizeKindOf(share), false);
  if (const auto known = costs_.find(key); known != costs_.end()) return known->second;
  const absl::StatusOr<ModelLayer> trial = CreateHostLayer(checkpoint, share.stored(), device);
  if (absl::IsResourceExhausted(trial.status()))
    return costs_[key] = {options_.budgets_are_free ? unpadded : room + 1};
  EXPERTD_RETURN_IF_ERROR(trial.status());
  EXPERTD_ASSIGN_OR_RETURN(const uint64_t workspace,
                           WorkspaceBytes(trial->view, kResident, device, options_.reserve_tokens));
  return costs_[key] = {trial->bytes(), workspace};
}

}  // namespace expertd::service
