// What one connection's leases hold together, so that opening more leases gains it nothing.

#ifndef EXPERTD_SERVICE_MEMORY_ACCOUNT_H_
#define EXPERTD_SERVICE_MEMORY_ACCOUNT_H_

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>

#include "absl/status/status.h"
#include "service/device/device.h"
#include "service/memory/ledger.h"

namespace expertd::service {

// A connection gets a quarter of each total, or one lease's limit if that is more. It never gets
// over 15/16 of a total of bytes.
Limits ConnectionLimits(const Limits& lease, const Limits& total);

// Safe to use from several threads. A null device stands for host memory.
class Account {
 public:
  explicit Account(const Limits& limits);

  uint64_t number() const { return number_; }
  Ledger& ledger() { return ledger_; }

  // The bytes of its regions, weights and rings in that memory. The counter lasts as long as this.
  std::atomic<uint64_t>& BytesIn(const Device* device);

  // Refuses a connection that would take more than 15/16 of the memory that others do not use.
  // `coming` bytes have been added to BytesIn, but have yet to be allocated.
  absl::Status CheckLeavesRoom(const Device* device, uint64_t coming);

 private:
  const uint64_t number_;
  Ledger ledger_;
  std::mutex mutex_;
  std::map<const Device*, std::atomic<uint64_t>> bytes_;  // Guarded by mutex_.
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_MEMORY_ACCOUNT_H_
