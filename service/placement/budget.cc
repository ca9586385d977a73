#include "service/placement/budget.h"

#include <algorithm>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace expertd::service {

Claim operator+(const Claim& a, const Claim& b) {
  Claim sum = {a.weights + b.weights, std::max(a.workspace, b.workspace), a.on_peers};
  for (const auto& [peer, bytes] : b.on_peers)
    sum.on_peers[peer] = std::max(sum.on_peers[peer], bytes);
  return sum;
}

std::map<Device*, Reservation> ReservationsFor(Device& device, const Claim& all,
                                               const Budgets& budgets) {
  Reservation own = {all.workspace};
  if (const std::optional<uint64_t> budget = BudgetOf(budgets, device))
    own.limit = std::max(all.workspace, *budget - std::min(*budget, all.weights));
  std::map<Device*, Reservation> reservations = {{&device, own}};
  // What a peer's budget has left is its own queue's to grow into.
  for (const auto& [peer, bytes] : all.on_peers)
    reservations[peer] = {bytes, BudgetOf(budgets, *peer) ? bytes : UINT64_MAX};
  return reservations;
}

std::optional<uint64_t> BudgetOf(const Budgets& budgets, const Device& device) {
  auto budget = budgets.find(device.name());
  if (budget == budgets.end() && !device.is_host()) budget = budgets.find("");
  return budget == budgets.end() ? std::nullopt : std::optional(budget->second);
}

absl::Status CheckBudgets(const Budgets& budgets, absl::Span<Device* const> devices) {
  for (const auto& [name, bytes] : budgets) {
    if (name.empty() || std::ranges::count(devices, name, &Device::name) > 0) continue;
    return absl::InvalidArgumentError(absl::StrCat("--budget_mib names \"", absl::CHexEscape(name),
                                                   "\", which is not in --devices"));
  }
  if (budgets.contains("") && std::ranges::all_of(devices, &Device::is_host)) {
    return absl::InvalidArgumentError(
        "--budget_mib has a budget for GPUs, but there is none; write cpu=N for host memory");
  }
  return absl::OkStatus();
}

}  // namespace expertd::service
