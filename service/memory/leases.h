// The leases that have not ended.

#ifndef EXPERTD_SERVICE_MEMORY_LEASES_H_
#define EXPERTD_SERVICE_MEMORY_LEASES_H_

#include <chrono>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "service/memory/lease.h"

namespace expertd::service {

struct LeaseLimits {
  Limits each;
  Limits total;
  std::chrono::seconds longest_grace{};
};

// Safe to use from several threads. A `peer` is gRPC's name for a connection.
class Leases {
 public:
  Leases(const LeaseLimits& limits, Workers& workers);
  ~Leases();

  // Sets the limit of the leases that are opened from now on.
  void LimitInlineBytes(uint64_t each);
  // Call it for each new connection, which may have the name of one that has ended.
  void ForgetPeer(absl::string_view peer);

  // Call it when an OpenLease stream opens. Returns `resume` if that lease lives, and else a new
  // one's id.
  absl::StatusOr<std::string> Attach(const std::string& resume, std::chrono::seconds grace,
                                     absl::string_view peer = "");
  // Call it when that stream ends. A lease without streams ends when its grace has passed.
  void Detach(const std::string& id);
  void EndExpired();
  void End(const std::string& id);

  // An empty id gives the lease of `peer`'s callers that have none.
  absl::StatusOr<std::shared_ptr<Lease>> Find(absl::string_view id, absl::string_view peer = "");
  Limits connection_limits() const;
  const Ledger& total() const { return *total_; }

 private:
  using Clock = std::chrono::steady_clock;

  struct Entry {
    std::shared_ptr<Lease> lease;
    Charge charge;
    int64_t streams = 0;
    std::chrono::seconds grace{};
    Clock::time_point expires = Clock::time_point::max();
  };
  using Entries = std::map<std::string, Entry, std::less<>>;
  // A connection's state. Each member lasts for as long as a lease or a call uses it.
  struct Peer {
    std::weak_ptr<Account> account;
    std::weak_ptr<Lease> no_lease;
  };

  // Needs the lock.
  std::shared_ptr<Lease> NewLease(std::string id, Peer& peer);
  // Lets go of `lock` first.
  void End(Entries::iterator entry, std::unique_lock<std::mutex>& lock);

  const std::shared_ptr<Ledger> total_;
  Workers& workers_;
  mutable std::mutex mutex_;  // Guards the rest.
  LeaseLimits limits_;
  Entries entries_;
  std::map<std::string, Peer> peers_;
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_MEMORY_LEASES_H_
