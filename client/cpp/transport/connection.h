// The gRPC channel and the lease, which a client shares with the handles that it made.

#ifndef EXPERTD_CLIENT_CPP_TRANSPORT_CONNECTION_H_
#define EXPERTD_CLIENT_CPP_TRANSPORT_CONNECTION_H_

#include <atomic>
#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/cpp/base/interrupt.h"
#include "client/cpp/transport/ring_pool.h"
#include "client/cpp/transport/ring_source.h"
#include "client/cpp/transport/stream_channels.h"
#include "client/cpp/wire/protocol.h"
#include "expertd/client.h"

namespace google::protobuf {
class Message;
}

namespace grpc {
class ByteBuffer;
}

namespace expertd {
inline namespace api {

// For requests that only free something, so that a stuck daemon holds up no destructor
// for long.
inline constexpr absl::Duration kReleaseTimeout = absl::Seconds(20);

// Whether a request may be sent again if its connection is lost.
enum class Repeat { kAlways, kIfNotRun };

// Whether a call that times out or is interrupted must still wait until the daemon has stopped
// writing: see in_place.h.
enum class Writes { kReplyOnly, kInPlace };

// Thread-safe.
class Connection {
 public:
  using Message = google::protobuf::Message;
  using MakeChannels = std::unique_ptr<StreamChannels> (*)(Connection&);

  static absl::StatusOr<std::shared_ptr<Connection>> Open(ClientOptions options,
                                                          MakeChannels make_channels);

  Connection(ClientOptions options, MakeChannels make_channels);
  ~Connection();

  // Runs `call` with the time that is left. If that finds the connection or the lease lost, and a
  // new one can be had, runs it once more.
  absl::Status Reconnecting(Timeout timeout, absl::FunctionRef<absl::Status(absl::Duration)> call,
                            Repeat repeat = Repeat::kAlways);

  // `method` is a full path, such as "/expertd.v1.Expertd/ListDevices".
  absl::Status Call(const std::string& method, const Message& request, Message* response,
                    absl::Duration timeout, Writes writes = Writes::kReplyOnly);

  absl::Status Call(const std::string& method, const grpc::ByteBuffer& request,
                    grpc::ByteBuffer* response, absl::Duration timeout, Writes writes);

  // For a request that frees something. It stays in flight if the wait for its answer ends early.
  absl::Status Release(const std::string& method, const Message& request, absl::Duration timeout);

  // An ExecuteRequest, on a stream that no other call uses meanwhile.
  absl::Status Execute(const Message& request, Message* response, absl::Duration timeout,
                       Writes writes);
  const RingSource& ring_source() const { return ring_source_; }
  RingPool& rings() { return rings_; }
  StreamChannels& stream_channels() { return *stream_channels_; }

  // Ends the lease. Calls in flight give up within a slice of their wait.
  void Close();
  bool closed() const { return closed_; }
  // Of a wait that starts now.
  WaitLimit LimitOf(Timeout timeout) const {
    return {absl::Now() + timeout.value_or(options_.timeout), closed_};
  }

  // Before a call that names a model. If the model was loaded after this client connected, it asks
  // the daemon which weights the name stands for, so that a reconnection keeps it to those.
  absl::Status LearnModelName(const std::string& name, Timeout timeout);

  const ClientOptions& options() const { return options_; }
  std::string lease() const;
  // Whether the daemon said that it holds one of several shards, when the lease was opened.
  bool sharded() const { return sharded_; }
  bool orders_streams() const { return orders_streams_; }
  // Empty unless the address is "unix:PATH".
  const std::string& socket_path() const { return socket_path_; }

 private:
  struct Link;
  struct State;

  template <typename Payload>
  absl::Status CallWith(const std::string& method, const Payload& request, Payload* response,
                        absl::Duration timeout, Writes writes);

  WaitLimit LimitIn(absl::Duration timeout) const;

  // Reconnects, unless another thread has done so since links_ was `links`.
  absl::Status Relink(uint64_t links, absl::Duration timeout);

  const ClientOptions options_;
  const std::string socket_path_;
  std::atomic<uint64_t> links_ = 0;  // How many have been made.
  std::atomic<bool> closed_ = false;
  std::atomic<bool> sharded_ = false;
  std::atomic<bool> loads_models_ = false;
  std::atomic<bool> orders_streams_ = false;
  std::unique_ptr<State> state_;
  const RingSource ring_source_;
  RingPool rings_{ring_source_};
  const std::unique_ptr<StreamChannels> stream_channels_;
};

// Calls a method of expertd.v1.Expertd. A null connection is a closed one.
absl::Status CallDaemon(Connection* connection, const char* method,
                        const Connection::Message& request, Connection::Message* response,
                        Timeout timeout);

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_TRANSPORT_CONNECTION_H_
