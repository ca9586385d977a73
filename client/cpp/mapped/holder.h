// Offers a client's mapped layers to the next daemon on its socket, which then needs no second copy
// of them. mapping.proto has the protocol.

#ifndef EXPERTD_CLIENT_CPP_MAPPED_HOLDER_H_
#define EXPERTD_CLIENT_CPP_MAPPED_HOLDER_H_

#include <sys/types.h>

#include <memory>
#include <string>

#include "absl/status/status.h"
#include "client/cpp/base/fork.h"
#include "client/cpp/mapped/mapped_layer.h"

namespace expertd {
inline namespace api {

class Holder {
 public:
  // Only processes of `daemon_user` are answered.
  Holder(const std::string& daemon_socket, uid_t daemon_user);
  Holder(const Holder&) = delete;
  Holder& operator=(const Holder&) = delete;
  ~Holder();

  // Listens, unless its socket is there already. A supervisor may remove the folder between
  // daemons.
  absl::Status Listen();
  // -1 while it does not listen.
  int listener() const { return listener_ ? listener_->get() : -1; }
  // When the listener is readable. False if no connection could be accepted.
  bool Answer(const MappedLayers& layers) const;

 private:
  const std::string folder_;
  const uid_t daemon_user_;
  const std::string name_;  // Of its socket in the folder.
  std::unique_ptr<UnsharedFd> listener_;
};

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_MAPPED_HOLDER_H_
