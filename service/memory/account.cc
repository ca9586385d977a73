#include "service/memory/account.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "service/base/host_memory.h"
#include "service/base/size_text.h"

namespace expertd::service {
namespace {

// For so little, asking the kernel or the driver what is free is not worth its time.
constexpr uint64_t kUncheckedBytes = 64 << 20;

uint64_t NewAccountNumber() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

bool HasRoom(const Device* device, uint64_t bytes) {
  if (device == nullptr) return TakeHostMemory("", bytes, absl::OkStatus).ok();
  return bytes <= device->FreeBytes().value_or(UINT64_MAX);
}

}  // namespace

Limits ConnectionLimits(const Limits& lease, const Limits& total) {
  // Bytes run out even where no flag gives them a total, so there one lease's limit still holds.
  const auto bytes = [&](uint64_t Limits::* resource) {
    const uint64_t most = total.*resource - total.*resource / 16;
    if (lease.*resource == 0) return most;
    const uint64_t share = std::max(lease.*resource, total.*resource / 4);
    return most == 0 ? share : std::min(share, most);
  };
  const auto share = [&](uint64_t Limits::* resource) {
    const bool lifted = lease.*resource == 0 || total.*resource == 0;
    return lifted ? 0 : std::max(lease.*resource, total.*resource / 4);
  };
  return {.bytes = bytes(&Limits::bytes),
          .regions = share(&Limits::regions),
          .calls = share(&Limits::calls),
          .rings = share(&Limits::rings),
          .plans = share(&Limits::plans),
          .leases = (total.leases + 3) / 4,
          .inline_bytes = bytes(&Limits::inline_bytes),
          .descriptors = share(&Limits::descriptors)};
}

Account::Account(const Limits& limits)
    : number_(NewAccountNumber()), ledger_(Ledger::Scope::kConnection, limits) {}

std::atomic<uint64_t>& Account::BytesIn(const Device* device) {
  const std::lock_guard lock(mutex_);
  return bytes_[device];
}

absl::Status Account::CheckLeavesRoom(const Device* device, uint64_t coming) {
  const uint64_t held = BytesIn(device);
  const uint64_t for_others = held / 15;
  if (held <= kUncheckedBytes || HasRoom(device, coming + for_others)) return absl::OkStatus();
  // What does not fit at all is refused by the allocation, which says how much there is.
  if (coming > 0 && !HasRoom(device, coming)) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat(
      "the connection would hold ", SizeText(held), " of ",
      device == nullptr ? "host" : device->name(), " memory, and so must leave ",
      SizeText(for_others),
      " free for other clients, but would not (--max_lease_mib sets a fixed limit instead)"));
}

}  // namespace expertd::service
