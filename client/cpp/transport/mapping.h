// A region's memory in this process's address space.

#ifndef EXPERTD_CLIENT_CPP_TRANSPORT_MAPPING_H_
#define EXPERTD_CLIENT_CPP_TRANSPORT_MAPPING_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/cpp/base/fork.h"
#include "client/cpp/base/interrupt.h"

namespace expertd {
inline namespace api {

class Mapping {
 public:
  Mapping() = default;
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  virtual ~Mapping() = default;

  virtual void* data() const = 0;
  virtual std::optional<int> cuda_ordinal() const = 0;
  // See Region::Synchronize.
  virtual absl::Status Synchronize(std::optional<void*> stream) const = 0;
  // See Region::NoteLastUse.
  virtual absl::Status NoteLastUse(void* /*stream*/) { return absl::OkStatus(); }
  // Before the region lets go of it: waits for this process's work that may use the memory.
  virtual void AwaitLastUse() {}
  // See Region::Unshare.
  virtual absl::Status Unshare() = 0;
};

// What a ticket is traded for: a region's descriptor, and the connection that it came by.
struct Redeemed {
  std::unique_ptr<UnsharedFd> memory;
  std::unique_ptr<UnsharedFd> socket;
};

absl::StatusOr<Redeemed> RedeemTicket(const std::string& socket_path, const std::string& ticket,
                                      const WaitLimit& limit);

// It does not take over `fd`.
absl::StatusOr<std::unique_ptr<Mapping>> MapHost(int fd, uint64_t bytes);

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_TRANSPORT_MAPPING_H_
