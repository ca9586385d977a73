#include "service/memory/leases.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "service/base/status.h"

namespace expertd::service {

Leases::Leases(const LeaseLimits& limits, Workers& workers)
    : total_(std::make_shared<Ledger>(Ledger::Scope::kTotal, limits.total)),
      workers_(workers),
      limits_(limits) {}

Leases::~Leases() {
  for (const auto& [id, entry] : entries_) entry.lease->End();
}

void Leases::LimitInlineBytes(uint64_t each) {
  const std::lock_guard lock(mutex_);
  limits_.each.inline_bytes = each;
}

Limits Leases::connection_limits() const {
  const std::lock_guard lock(mutex_);
  return ConnectionLimits(limits_.each, limits_.total);
}

void Leases::ForgetPeer(absl::string_view peer) {
  const std::lock_guard lock(mutex_);
  peers_.erase(std::string(peer));
}

std::shared_ptr<Lease> Leases::NewLease(std::string id, Peer& peer) {
  std::shared_ptr<Account> account = peer.account.lock();
  if (account == nullptr) {
    account = std::make_shared<Account>(ConnectionLimits(limits_.each, limits_.total));
    peer.account = account;
  }
  return std::make_shared<Lease>(std::move(id), limits_.each, account, total_, workers_);
}

absl::StatusOr<std::string> Leases::Attach(const std::string& resume, std::chrono::seconds grace,
                                           absl::string_view peer) {
  const std::lock_guard lock(mutex_);
  if (grace > limits_.longest_grace) {
    return absl::InvalidArgumentError(
        absl::StrCat("grace_seconds is ", grace.count(), ", but the limit is ",
                     limits_.longest_grace.count(), " (--max_grace_seconds)"));
  }
  auto found = entries_.find(resume);
  if (found == entries_.end()) {
    const auto lease = NewLease(RandomToken(), peers_[std::string(peer)]);
    EXPERTD_ASSIGN_OR_RETURN(Charge charge, lease->Take(Resource::kLeases));
    found = entries_.emplace(lease->id(), Entry{lease, std::move(charge)}).first;
  }
  Entry& entry = found->second;
  ++entry.streams;
  entry.lease->SetInGrace(false);
  entry.grace = grace;
  entry.expires = Clock::time_point::max();
  return found->first;
}

void Leases::Detach(const std::string& id) {
  std::unique_lock lock(mutex_);
  const auto found = entries_.find(id);
  if (found == entries_.end() || --found->second.streams > 0) return;
  if (found->second.grace.count() == 0) return End(found, lock);
  found->second.lease->SetInGrace(true);
  found->second.expires = Clock::now() + found->second.grace;
}

void Leases::EndExpired() {
  const auto expired = [now = Clock::now()](const auto& entry) {
    return entry.second.expires <= now;
  };
  while (true) {
    std::unique_lock lock(mutex_);
    const auto found = std::ranges::find_if(entries_, expired);
    if (found == entries_.end()) break;
    End(found, lock);
  }
  const std::lock_guard lock(mutex_);
  std::erase_if(peers_, [](const auto& peer) { return peer.second.account.expired(); });
}

void Leases::End(const std::string& id) {
  std::unique_lock lock(mutex_);
  if (const auto found = entries_.find(id); found != entries_.end()) End(found, lock);
}

void Leases::End(Entries::iterator entry, std::unique_lock<std::mutex>& lock) {
  const auto ended = entries_.extract(entry);
  lock.unlock();
  ended.mapped().lease->End();
}

absl::StatusOr<std::shared_ptr<Lease>> Leases::Find(absl::string_view id, absl::string_view peer) {
  const std::lock_guard lock(mutex_);
  if (id.empty()) {
    Peer& known = peers_[std::string(peer)];
    std::shared_ptr<Lease> lease = known.no_lease.lock();
    if (lease == nullptr) known.no_lease = lease = NewLease("", known);
    return lease;
  }
  const auto found = entries_.find(id);
  if (found == entries_.end()) return NoSuchLease();
  EXPERTD_RETURN_IF_ERROR(found->second.lease->CheckOpen());
  return found->second.lease;
}

}  // namespace expertd::service
