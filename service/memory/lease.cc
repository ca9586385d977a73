#include "service/memory/lease.h"

#include <random>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "service/base/status.h"

namespace expertd::service {
namespace {

absl::Status NeedsLease(absl::string_view what) {
  return absl::FailedPreconditionError(
      absl::StrCat(what, " needs a lease: send the id from OpenLease as expertd-lease metadata"));
}

// The count starts at the time in microseconds. Handles are made more slowly than that, so none
// repeats one from before a restart.
uint64_t NewHandle() {
  static std::atomic<uint64_t> last = absl::ToUnixMicros(absl::Now());
  return ++last;
}

uint64_t NewNumber() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

const Device* MemoryOf(const Device* device) {
  return device == nullptr || device->is_host() ? nullptr : device;
}

}  // namespace

absl::Status NoSuchLease() { return absl::NotFoundError("the lease is unknown or has ended"); }

std::string RandomToken() {
  std::random_device entropy;
  return absl::StrFormat("%08x%08x%08x%08x", entropy(), entropy(), entropy(), entropy());
}

void Refund::operator()(Lease* charged) const {
  charged->own_.GiveBack(resource, amount);
  charged->account_->ledger().GiveBack(resource, amount);
  charged->total_->GiveBack(resource, amount);
  if (bytes_in_memory != nullptr) *bytes_in_memory -= amount;
}

Lease::Lease(std::string id, const Limits& limits, std::shared_ptr<Account> account,
             std::shared_ptr<Ledger> total, Workers& workers)
    : id_(std::move(id)),
      number_(id_.empty() ? 0 : NewNumber()),
      first_handle_(NewHandle()),
      own_(Ledger::Scope::kLease, limits),
      account_(std::move(account)),
      total_(std::move(total)),
      workers_(workers) {}

absl::StatusOr<Charge> Lease::Take(Resource resource, uint64_t amount) {
  EXPERTD_RETURN_IF_ERROR(own_.Take(resource, amount));
  if (absl::Status refused = account_->ledger().Take(resource, amount); !refused.ok()) {
    own_.GiveBack(resource, amount);
    return refused;
  }
  if (absl::Status refused = total_->Take(resource, amount); !refused.ok()) {
    own_.GiveBack(resource, amount);
    account_->ledger().GiveBack(resource, amount);
    return refused;
  }
  return Charge(this, Refund{shared_from_this(), resource, amount});
}

absl::StatusOr<Charge> Lease::TakeMemory(const Device* device, uint64_t bytes) {
  EXPERTD_ASSIGN_OR_RETURN(Charge charge, Take(Resource::kBytes, bytes));
  std::atomic<uint64_t>& in_memory = account_->BytesIn(MemoryOf(device));
  in_memory += bytes;
  charge.get_deleter().bytes_in_memory = &in_memory;
  EXPERTD_RETURN_IF_ERROR(CheckLeavesRoom(device, bytes));
  return charge;
}

absl::Status Lease::CheckLeavesRoom(const Device* device, uint64_t coming) const {
  if (own_.limit(Resource::kBytes) != 0) return absl::OkStatus();
  return account_->CheckLeavesRoom(MemoryOf(device), coming);
}

absl::StatusOr<Allowance> Lease::Reserve(const Device* device, uint64_t bytes) {
  if (id_.empty()) return NeedsLease("owning memory");
  Allowance allowance;
  EXPERTD_ASSIGN_OR_RETURN(allowance.handle, Take(Resource::kRegions));
  EXPERTD_ASSIGN_OR_RETURN(allowance.bytes, TakeMemory(device, bytes));
  return allowance;
}

absl::StatusOr<Allowance> Lease::ReserveRing(uint64_t bytes) {
  if (id_.empty()) return NeedsLease("a ring");
  Allowance allowance;
  EXPERTD_ASSIGN_OR_RETURN(allowance.handle, Take(Resource::kRings));
  EXPERTD_ASSIGN_OR_RETURN(allowance.bytes, TakeMemory(nullptr, bytes));
  // A ring takes two descriptors: its memfd and its socket.
  EXPERTD_ASSIGN_OR_RETURN(allowance.descriptors, Take(Resource::kDescriptors, 2));
  return allowance;
}

absl::StatusOr<Allowance> Lease::ReservePlan() {
  if (id_.empty()) return NeedsLease("a plan");
  EXPERTD_ASSIGN_OR_RETURN(Charge one, Take(Resource::kPlans));
  return Allowance{std::move(one)};
}

absl::StatusOr<uint64_t> Lease::Insert(std::any object) {
  const std::lock_guard lock(mutex_);
  if (ended_) return NoSuchLease();
  return objects_.emplace(NewHandle(), std::move(object)).first->first;
}

absl::Status Lease::Unknown(absl::string_view what, uint64_t handle) const {
  if (id_.empty()) return NeedsLease(absl::StrCat(what, " ", handle));
  return absl::NotFoundError(absl::StrCat(
      "this lease has no ", what, " ", handle,
      handle < first_handle_ ? ", which is older than the lease: after a restart of the daemon or "
                               "a lost connection, it must be made anew"
                             : ""));
}

void Lease::End() {
  std::map<uint64_t, std::any> released;
  const std::lock_guard lock(mutex_);
  ended_ = true;
  released.swap(objects_);
}

}  // namespace expertd::service
