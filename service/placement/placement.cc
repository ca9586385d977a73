#include "service/placement/placement.h"

#include <algorithm>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "service/base/size_text.h"
#include "service/base/status.h"

namespace expertd::service {
namespace {

Cost Plus(Cost a, Cost b) { return {a.weights + b.weights, std::max(a.workspace, b.workspace)}; }

std::string Room(const Site& site) {
  return absl::StrCat(
      site.name, " has ", SizeText(site.bytes), site.budgeted ? " (--budget_mib)" : " free",
      site.loaded.weights == 0
          ? ""
          : absl::StrCat(" beside the ", SizeText(site.loaded.weights), " of other models"));
}

absl::Status PlacePinned(absl::Span<const int64_t> layers, absl::Span<const Site> sites,
                         const Pin& pin, Placement& placement) {
  const auto* const site = std::ranges::find(sites, pin.device, &Site::name);
  if (site == sites.end()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "--placement names \"", absl::CHexEscape(pin.device), "\", which is not in --devices"));
  }
  const size_t index = site - sites.begin(), before = placement.site_of.size();
  Cost& used = placement.used[index];
  for (size_t layer = 0; layer < layers.size(); ++layer) {
    if (layers[layer] < pin.first || layers[layer] > pin.last) continue;
    EXPERTD_ASSIGN_OR_RETURN(const Cost cost, site->cost(layer));
    used = Plus(used, cost);
    placement.site_of[layer] = index;
  }
  if (placement.site_of.size() == before) {
    return absl::InvalidArgumentError(absl::StrCat(
        "--placement names layers ", pin.first, " to ", pin.last, ", but the MoE layers are among ",
        std::ranges::min(layers), " to ", std::ranges::max(layers)));
  }
  if (used.weights + used.workspace <= site->bytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat(
      "the layers that --placement puts on ", site->name, " need ", SizeText(used.weights), " and ",
      SizeText(used.workspace), " of workspace, but ", Room(*site)));
}

absl::Status DoesNotFit(absl::Span<const Site> sites, const Placement& placement, Cost left_over,
                        size_t layers) {
  Cost all = left_over;
  for (const Cost& used : placement.used) all = Plus(all, used);
  std::vector<std::string> rooms;
  for (const Site& site : sites) rooms.push_back(Room(site));
  const bool has_host = std::ranges::count(sites, "cpu", &Site::name) > 0;
  const char* const hint = has_host ? "" : "; add cpu to --devices to keep them in host memory";
  return absl::ResourceExhaustedError(absl::StrCat(
      "the MoE layers need ", SizeText(all.weights),
      all.workspace == 0 ? ""
                         : absl::StrCat(" and ", SizeText(all.workspace),
                                        " of workspace on each device (--reserve_tokens)"),
      ", but ", absl::StrJoin(rooms, " and "), ": ", layers - placement.site_of.size(), " of ",
      layers, " layers are left over", hint));
}

}  // namespace

absl::StatusOr<Placement> PlaceLayers(absl::Span<const int64_t> layers,
                                      absl::Span<const Site> sites, absl::Span<const Pin> pins) {
  Placement placement;
  for (const Site& site : sites) placement.used.push_back({.workspace = site.loaded.workspace});
  for (const Pin& pin : pins) EXPERTD_RETURN_IF_ERROR(PlacePinned(layers, sites, pin, placement));
  Cost cost;  // Of the layer that was tried last.
  const auto try_on = [&](size_t site, size_t layer) -> absl::Status {
    if (placement.site_of.contains(layer)) return absl::OkStatus();
    EXPERTD_ASSIGN_OR_RETURN(cost, sites[site].cost(layer));
    const Cost used = Plus(placement.used[site], cost);
    if (used.weights + used.workspace > sites[site].bytes) return absl::OkStatus();
    placement.used[site] = used;
    placement.site_of[layer] = site;
    return absl::OkStatus();
  };
  for (size_t site = 0; site < sites.size(); ++site) {
    for (const size_t layer : sites[site].held) EXPERTD_RETURN_IF_ERROR(try_on(site, layer));
  }
  Cost left_over;
  for (size_t layer = 0; layer < layers.size(); ++layer) {
    cost = {};
    for (size_t site = 0; site < sites.size(); ++site) EXPERTD_RETURN_IF_ERROR(try_on(site, layer));
    if (!placement.site_of.contains(layer)) left_over = Plus(left_over, cost);
  }
  if (placement.site_of.size() == layers.size()) return placement;
  return DoesNotFit(sites, placement, left_over, layers.size());
}

}  // namespace expertd::service
