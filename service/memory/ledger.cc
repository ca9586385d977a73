#include "service/memory/ledger.h"

#include "absl/strings/str_cat.h"
#include "service/base/size_text.h"

namespace expertd::service {
namespace {

struct Wording {
  const char* name;
  const char* unit;
  const char* flag;
};

constexpr Wording kWordings[kResources] = {
    {"bytes", "of memory", "mib"},
    {"regions", "regions and weights", "regions"},
    {"calls", "calls in flight", "calls"},
    {"streams", "open streams", "calls"},
    {"rings", "rings", "rings"},
    {"plans", "plans", "plans"},
    {"leases", "leases", "leases"},
    {"inline_bytes", "of inline data", "inline_mib"},
    {"descriptors", "descriptors for mapped regions and rings", ""}};

// The flag or setting that an operator would change to raise the limit.
std::string SourceOfLimit(Ledger::Scope scope, Resource resource) {
  if (resource == Resource::kDescriptors)
    return scope == Ledger::Scope::kTotal ? "half of ulimit -n" : "a quarter of ulimit -n";
  const char* const flag = kWordings[static_cast<size_t>(resource)].flag;
  if (scope == Ledger::Scope::kLease) return absl::StrCat("--max_lease_", flag);
  if (scope == Ledger::Scope::kTotal) return absl::StrCat("--max_total_", flag);
  if (resource == Resource::kLeases) return "a quarter of --max_total_leases";
  return absl::StrCat("--max_lease_", flag, ", or a connection's share of --max_total_", flag);
}

}  // namespace

const char* NameOf(Resource resource) { return kWordings[static_cast<size_t>(resource)].name; }

Ledger::Ledger(Scope scope, const Limits& limits)
    : scope_(scope),
      limits_{limits.bytes, limits.regions, limits.calls,        limits.calls,      limits.rings,
              limits.plans, limits.leases,  limits.inline_bytes, limits.descriptors} {}

absl::Status Ledger::Take(Resource resource, uint64_t amount) {
  std::atomic<uint64_t>& used = used_[Index(resource)];
  const uint64_t most = limit(resource);
  uint64_t before = used;
  do {
    if (most != 0 && amount > most - before) return Refusal(resource, before, amount);
  } while (!used.compare_exchange_weak(before, before + amount));
  return absl::OkStatus();
}

absl::Status Ledger::Refusal(Resource resource, uint64_t used, uint64_t amount) const {
  constexpr const char* kHolders[] = {"the lease", "the connection", "the daemon"};
  const bool bytes = resource == Resource::kBytes || resource == Resource::kInline;
  const auto text = [&](uint64_t count) { return bytes ? SizeText(count) : absl::StrCat(count); };
  return absl::ResourceExhaustedError(absl::StrCat(
      kHolders[static_cast<size_t>(scope_)], " has ", text(used), " ",
      kWordings[Index(resource)].unit,
      scope_ == Scope::kTotal ? " and is asked for " : " and asks for ", text(amount),
      " more, but may have ", text(limit(resource)), " (", SourceOfLimit(scope_, resource), ")"));
}

}  // namespace expertd::service
