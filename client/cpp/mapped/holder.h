// Offers a client's mapped layers to the next daemon on its socket, which then needs no second copy
// of them. mapping.proto has the protocol.

#ifndef EXPERTD_CLIENT_CPP_MAPPED_HOLDER_H_
#define EXPERTD_CLIENT_CPP_MAPPED_HOLDER_H_

#include <sys/types.h>

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "client/cpp/base/fork.h"
#include "client/cpp/mapped/mapped_layer.h"

namespace expertd {
inline namespace api {

class Holder {
 public:
  // Only processes of `daemon_user` are answered.
  static absl::StatusOr<std::unique_ptr<Holder>> Listen(const std::string& daemon_socket,
                                                        uid_t daemon_user);

  Holder(std::string folder, uid_t daemon_user);
  Holder(const Holder&) = delete;
  Holder& operator=(const Holder&) = delete;
  ~Holder();

  int listener() const { return listener_->get(); }
  // When the listener is readable.
  void Answer(const MappedLayers& layers) const;

 private:
  absl::Status Bind();

  const std::string folder_;
  const uid_t daemon_user_;
  std::string name_;  // Of its socket in the folder, once that is there.
  std::unique_ptr<UnsharedFd> listener_;
};

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_MAPPED_HOLDER_H_
