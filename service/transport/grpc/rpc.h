// What the gRPC calls have in common.

#ifndef EXPERTD_SERVICE_TRANSPORT_GRPC_RPC_H_
#define EXPERTD_SERVICE_TRANSPORT_GRPC_RPC_H_

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "expertd/v1/service.grpc.pb.h"
#include "service/handlers/daemon.h"

namespace expertd::service {

// A session takes Execute's requests as bytes.
class Service final : public v1::Expertd::WithRawMethod_Execute<v1::Expertd::AsyncService> {
 public:
  // Unlike the generated methods, these let a request or a reply be bytes.
  using grpc::Service::RequestAsyncServerStreaming;
  using grpc::Service::RequestAsyncUnary;
};

struct Door {
  Daemon& daemon;
  Service service;
  std::unique_ptr<grpc::ServerCompletionQueue> queue;
  std::atomic<int64_t> alive = 0;         // Every Rpc, those that await a request too.
  std::vector<std::string> model_admins;  // As in ServerOptions.
};

// A completion queue's tag. The argument is the event's `ok`.
using Event = std::function<void(bool)>;

// One call, from before its request arrives. It owns itself.
class Rpc {
 protected:
  explicit Rpc(Door& door) : door_(door) { ++door_.alive; }
  ~Rpc() { --door_.alive; }

  absl::StatusOr<std::shared_ptr<Lease>> FindLease(const grpc::ServerContext& context) const {
    const auto& metadata = context.client_metadata();
    const auto entry = metadata.find("expertd-lease");
    if (entry == metadata.end() || entry->second.empty())
      return door_.daemon.leases.Find("", context.peer());
    return door_.daemon.leases.Find({entry->second.data(), entry->second.size()});
  }

  // -1 for TCP.
  static int UnixSocketOf(const grpc::ServerContext& context);
  // PERMISSION_DENIED unless the caller may load and unload models.
  absl::Status CheckMayChangeModels(const grpc::ServerContext& context) const;

  Door& door_;
};

inline grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_TRANSPORT_GRPC_RPC_H_
