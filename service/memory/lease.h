// What a client owns, and its limits.

#ifndef EXPERTD_SERVICE_MEMORY_LEASE_H_
#define EXPERTD_SERVICE_MEMORY_LEASE_H_

#include <any>
#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "service/base/workers.h"
#include "service/memory/account.h"
#include "service/memory/ledger.h"

namespace expertd::service {

// 128 bits that cannot be guessed, in hexadecimal.
std::string RandomToken();

// Clients know this error by its message, and then ask for a new lease.
absl::Status NoSuchLease();

class Lease;

// A part of the limits of a lease, its connection and the daemon, given back on destruction. Empty
// by default.
struct Refund {
  void operator()(Lease* charged) const;
  std::shared_ptr<Lease> lease;
  Resource resource = Resource::kBytes;
  uint64_t amount = 0;
  std::atomic<uint64_t>* bytes_in_memory = nullptr;  // From Account::BytesIn, if it counts there.
};
using Charge = std::unique_ptr<Lease, Refund>;

// The charges for one region, set of weights, ring or plan.
struct Allowance {
  Charge handle;
  Charge bytes;
  Charge descriptors;
};

// Maps handles to shared objects. Whoever lets go of one last, it is destroyed by the workers.
// Safe to use from several threads.
class Lease : public std::enable_shared_from_this<Lease> {
 public:
  // Without an id, it stands for a connection's callers that have no lease, and can own nothing.
  Lease(std::string id, const Limits& limits, std::shared_ptr<Account> account,
        std::shared_ptr<Ledger> total, Workers& workers);

  const std::string& id() const { return id_; }
  // Tells leases apart, and is no secret. 0 without an id.
  uint64_t number() const { return number_; }
  // The number of the connection that opened the lease.
  uint64_t connection() const { return account_->number(); }
  bool ended() const { return ended_; }
  // During its grace period a lease refuses calls, so that the client learns that it must resume
  // the lease.
  void SetInGrace(bool in_grace) { in_grace_ = in_grace; }
  absl::Status CheckOpen() const { return ended_ || in_grace_ ? NoSuchLease() : absl::OkStatus(); }

  absl::StatusOr<Charge> Take(Resource resource, uint64_t amount = 1);
  // For a region or weights. A null device, like the CPU, stands for host memory.
  absl::StatusOr<Allowance> Reserve(const Device* device, uint64_t bytes);
  // Checks again after the allocation, as concurrent calls may each have found room before it.
  absl::Status CheckLeavesRoom(const Device* device) const { return CheckLeavesRoom(device, 0); }
  absl::StatusOr<Allowance> ReserveRing(uint64_t bytes);
  absl::StatusOr<Allowance> ReservePlan();

  // A handle is never 0, and is never given out again, even by a daemon that has restarted.
  template <typename T>
  absl::StatusOr<uint64_t> Add(std::unique_ptr<T> object, Allowance allowance) {
    auto destroy = [&workers = workers_,
                    held = std::make_shared<Allowance>(std::move(allowance))](T* unused) mutable {
      workers.Dispatch([unused, held = std::move(held)] { delete unused; });
    };
    return Insert(std::shared_ptr<T>(object.release(), std::move(destroy)));
  }

  // `what` is how an error speaks of the handle, such as "region".
  template <typename T>
  absl::StatusOr<std::shared_ptr<T>> Find(absl::string_view what, uint64_t handle) const {
    const std::lock_guard lock(mutex_);
    const auto entry = objects_.find(handle);
    const auto* const object =
        entry == objects_.end() ? nullptr : std::any_cast<std::shared_ptr<T>>(&entry->second);
    if (object == nullptr) return Unknown(what, handle);
    return *object;
  }

  template <typename T>
  absl::Status Release(absl::string_view what, uint64_t handle) {
    // Keeps the object until the lock is gone.
    const absl::StatusOr<std::shared_ptr<T>> object = Find<T>(what, handle);
    const std::lock_guard lock(mutex_);
    if (object.ok()) objects_.erase(handle);
    return object.status();
  }

  // Releases everything, and refuses more.
  void End();

 private:
  friend Refund;

  absl::StatusOr<Charge> TakeMemory(const Device* device, uint64_t bytes);
  absl::Status CheckLeavesRoom(const Device* device, uint64_t coming) const;
  absl::StatusOr<uint64_t> Insert(std::any object);
  absl::Status Unknown(absl::string_view what, uint64_t handle) const;

  const std::string id_;
  const uint64_t number_;
  const uint64_t first_handle_;
  Ledger own_;
  const std::shared_ptr<Account> account_;
  const std::shared_ptr<Ledger> total_;
  Workers& workers_;

  mutable std::mutex mutex_;
  std::map<uint64_t, std::any> objects_;  // Guarded by mutex_.
  std::atomic<bool> ended_ = false;       // Set under mutex_.
  std::atomic<bool> in_grace_ = false;
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_MEMORY_LEASE_H_
