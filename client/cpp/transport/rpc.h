// gRPC calls to a daemon: waiting for their answers, and giving them up.

#ifndef EXPERTD_CLIENT_CPP_TRANSPORT_RPC_H_
#define EXPERTD_CLIENT_CPP_TRANSPORT_RPC_H_

#include <google/protobuf/message.h>
#include <grpcpp/channel.h>
#include <grpcpp/generic/generic_stub.h>

#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "client/cpp/base/interrupt.h"

namespace expertd {
inline namespace api {

// Where calls go. It outlives them.
struct Peer {
  std::string address;
  std::shared_ptr<grpc::Channel> channel;
  std::string lease;  // Empty for none.
};

// What unary calls and streams share. One thread at a time uses it.
class Rpc {
 public:
  using Message = google::protobuf::Message;

  // Cancels the call, from any thread.
  void Cancel();
  // Whether gRPC has finished all that it was asked to do.
  bool finished();

 protected:
  struct Operations;

  // A call that is `named` can be withdrawn.
  Rpc(const Peer& peer, bool named);
  // Cancels the call if it is unfinished.
  ~Rpc();

  // OK once it is finished, or else why the wait has ended.
  absl::Status Await(const WaitLimit& limit);
  // For a named call that the caller gives up. Returns once it can write no more.
  void Withdraw();
  // For a named call that has ended. If gRPC has ended it and not the daemon, as when the
  // connection breaks, it may still be running.
  void AwaitStop();

  // These two are for a call that has ended.
  absl::Status status() const;
  absl::Status ParseReply(const std::string& method, Message* response);

  const Peer& peer_;
  const std::shared_ptr<Operations> operations_;

 private:
  enum class Progress { kUnknown, kRunning, kStopped };

  Progress AskToWithdraw(absl::Time deadline) const;

  std::string name_;
};

class UnaryCall : public Rpc {
 public:
  // If `in_place`, Run returns only once the daemon has stopped writing, whatever its limit.
  explicit UnaryCall(const Peer& peer, bool in_place = false)
      : Rpc(peer, in_place), in_place_(in_place) {}

  // `method` is a full path.
  absl::Status Run(const std::string& method, const Message& request, Message* response,
                   const WaitLimit& limit);
  absl::Status Run(const std::string& method, const grpc::ByteBuffer& request,
                   grpc::ByteBuffer* response, const WaitLimit& limit);
  // For a request that is to be served however long that takes: the limit ends only the wait. The
  // response is dropped.
  absl::Status Deliver(const std::string& method, const Message& request, const WaitLimit& limit);

 private:
  void Start(const std::string& method, const grpc::ByteBuffer& request);
  absl::Status Run(const std::string& method, const grpc::ByteBuffer& request,
                   const WaitLimit& limit);

  const bool in_place_;
};

// A stream that is used one exchange at a time.
class Stream : public Rpc {
 public:
  Stream(const Peer& peer, std::string method)
      : Rpc(peer, /*named=*/true), method_(std::move(method)) {}
  ~Stream();

  struct Options {
    bool in_place = false;  // As for a unary call.
    bool last = false;      // No other request follows.
  };

  // The first exchange opens the stream. After a failed one, it is of no use.
  absl::Status Exchange(const Message& request, Message* response, const WaitLimit& limit,
                        Options options);

 private:
  void AskForStatus();

  const std::string method_;
  bool open_ = false;
};

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_TRANSPORT_RPC_H_
