// How models share a device's budget, and what that leaves to its workspace.

#ifndef EXPERTD_SERVICE_PLACEMENT_BUDGET_H_
#define EXPERTD_SERVICE_PLACEMENT_BUDGET_H_

#include <cstdint>
#include <map>
#include <optional>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "service/device/device.h"
#include "service/engine/workspace.h"
#include "service/placement/model_options.h"

namespace expertd::service {

// The bytes that some models take of one device.
struct Claim {
  uint64_t weights = 0;  // With the slots of caches.
  uint64_t workspace = 0;
  // The workspaces that this device's calls need on other GPUs, which count among those GPUs'
  // weights.
  std::map<Device*, uint64_t> on_peers;
};

// Models share the workspace, so only their weights add up.
Claim operator+(const Claim& a, const Claim& b);

using Claims = std::map<const Device*, Claim>;

// The workspaces of the device's queue. `all` is the claim of every model on that device.
std::map<Device*, Reservation> ReservationsFor(Device& device, const Claim& all,
                                               const Budgets& budgets);

std::optional<uint64_t> BudgetOf(const Budgets& budgets, const Device& device);

// Refuses a budget that would apply to none of `devices`.
absl::Status CheckBudgets(const Budgets& budgets, absl::Span<Device* const> devices);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_PLACEMENT_BUDGET_H_
