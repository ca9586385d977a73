#include "service/memory/ledger.h"

#include "absl/strings/str_cat.h"

namespace expertd::service {
namespace {

struct Wording {
  const char* name;
  const char* unit;
  const char* flag;
};

constexpr Wording kWordings[kResources] = {{"bytes", "bytes", "mib"},
                                           {"regions", "regions and weights", "regions"},
                                           {"calls", "calls in flight", "calls"},
                                           {"streams", "open streams", "calls"},
                                           {"rings", "rings", "rings"},
                                           {"plans", "plans", "plans"},
                                           {"leases", "leases", "leases"},
                                           {"inline_bytes", "inline bytes", "inline_mib"}};

}  // namespace

const char* NameOf(Resource resource) { return kWordings[static_cast<size_t>(resource)].name; }

Ledger::Ledger(Scope scope, const Limits& limits)
    : scope_(scope), limits_{limits.bytes, limits.regions, limits.calls,  limits.calls,
                             limits.rings, limits.plans,   limits.leases, limits.inline_bytes} {}

absl::Status Ledger::Take(Resource resource, uint64_t amount) {
  std::atomic<uint64_t>& used = used_[Index(resource)];
  const uint64_t most = limit(resource);
  uint64_t before = used;
  do {
    if (most == 0 || amount <= most - before) continue;
    const Wording& wording = kWordings[Index(resource)];
    const bool total = scope_ == Scope::kTotal;
    return absl::ResourceExhaustedError(absl::StrCat(
        total ? "the daemon has " : "the lease has ", before, " ", wording.unit,
        total ? " and is asked for " : " and asks for ", amount, " more, but may have ", most,
        total ? " (--max_total_" : " (--max_lease_", wording.flag, ")"));
  } while (!used.compare_exchange_weak(before, before + amount));
  return absl::OkStatus();
}

}  // namespace expertd::service
