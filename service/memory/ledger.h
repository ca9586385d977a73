// How much of each resource is in use, by one lease, one connection or all, against a limit.

#ifndef EXPERTD_SERVICE_MEMORY_LEDGER_H_
#define EXPERTD_SERVICE_MEMORY_LEDGER_H_

#include <array>
#include <atomic>
#include <cstdint>

#include "absl/status/status.h"

namespace expertd::service {

enum class Resource {
  kBytes,
  kRegions,
  kCalls,
  kStreams,
  kRings,
  kPlans,
  kLeases,
  kInline,
  kDescriptors
};
inline constexpr size_t kResources = 9;

// Such as "regions".
const char* NameOf(Resource resource);

// 0 for no limit.
struct Limits {
  uint64_t bytes = 0;
  uint64_t regions = 0;  // A set of weights counts as one.
  uint64_t calls = 0;    // In flight; and open streams, counted apart.
  uint64_t rings = 0;
  uint64_t plans = 0;
  uint64_t leases = 0;
  uint64_t inline_bytes = 0;  // Of the requests and replies in flight.
  uint64_t descriptors = 0;   // Of mapped regions and rings.
};

// Safe to use from several threads.
class Ledger {
 public:
  enum class Scope { kLease, kConnection, kTotal };

  Ledger(Scope scope, const Limits& limits);

  // A refusal names the flag.
  absl::Status Take(Resource resource, uint64_t amount);
  void GiveBack(Resource resource, uint64_t amount) { used_[Index(resource)] -= amount; }

  uint64_t used(Resource resource) const { return used_[Index(resource)]; }
  uint64_t limit(Resource resource) const { return limits_[Index(resource)]; }

 private:
  static size_t Index(Resource resource) { return static_cast<size_t>(resource); }

  absl::Status Refusal(Resource resource, uint64_t used, uint64_t amount) const;

  const Scope scope_;
  const std::array<uint64_t, kResources> limits_;
  std::array<std::atomic<uint64_t>, kResources> used_{};
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_MEMORY_LEDGER_H_
