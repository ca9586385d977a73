// A stream-ordered ring, with buffers, for calls that a GPU makes one after another.

#ifndef EXPERTD_CLIENT_CPP_CUDA_STREAM_CHANNEL_H_
#define EXPERTD_CLIENT_CPP_CUDA_STREAM_CHANNEL_H_

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/cpp/cuda/doorbell.h"
#include "client/cpp/transport/connection.h"
#include "client/cpp/transport/ring.h"
#include "client/cpp/wire/wire.h"
#include "expertd/v1/execute.pb.h"

namespace expertd {
inline namespace api {

// A tensor in the caller's CUDA memory, which passes through the channel's buffer.
struct Carried {
  v1::RegionOffset* place;  // In the request, for the channel to fill in.
  void* data;
  uint64_t bytes;
  bool in;
  bool out;
};

struct OrderedCall {
  const v1::ExecuteRequest& request;
  CudaStream stream;
  Timeout timeout;
  absl::Span<const TensorField> outputs;
  absl::InlinedVector<Carried, 8> carried;
  const Client* client = nullptr;  // Makes the buffer, if anything is carried.
};

// Thread-safe. Only Enqueue takes a lock, and only the methods that are called in the context call
// CUDA, so a stream that waits holds up no other.
class StreamChannel {
 public:
  // As many as the daemon remembers checked.
  static constexpr uint32_t kEntries = 512;

  // In the doorbell's context.
  static absl::StatusOr<std::shared_ptr<StreamChannel>> Open(
      Connection& connection, std::shared_ptr<const Doorbell> doorbell, absl::Duration timeout);
  StreamChannel(const Connection& connection, std::shared_ptr<const Doorbell> doorbell,
                RingEnds ring);
  // Waits for the GPU. No graph may hold its calls.
  ~StreamChannel();

  const CudaContext& context() const { return doorbell_->context(); }
  bool ended() const { return ring_.layout.cell(0).withdrawn != 0; }

  // With the CUDA context current. A call that runs at once takes the entries in turn, and waits if
  // all are in use. One that is captured takes `entry`, which the caller has set aside for the
  // graph's life. `poisons` cover the call's outputs.
  absl::Status Enqueue(const OrderedCall& call, absl::Span<const DeviceFill> poisons,
                       std::optional<uint32_t> entry);
  // Waits until the daemon is done with the calls that were enqueued to run at once.
  void Drain(absl::Duration timeout) const;

  // In the context. The daemon is done with a call before its stream has read the cell and the
  // buffer, and a stream may be destroyed unannounced. So only an event can tell that it is past.
  absl::Status Mark(const CudaStream& stream);
  bool PastMark() const;
  // Before the first call of a new user, once the GPU is past all those of the last.
  void Restart() { posted_ = ring_.layout.header().taken.load(); }

  // One thread calls it every so often. It ends the channel if the daemon has gone or a call is
  // overdue.
  void Watch();
  // Releases the GPU from every wait, present or future.
  void End() const;

  // For one thread at a time: the first failure since it last asked, of the calls that the GPU has
  // got past.
  absl::Status TakeFailure();

 private:
  using Clock = std::chrono::steady_clock;

  struct Buffer {
    Region region;
    uint64_t address = 0;  // For the GPU.
    bool on_host = false;
  };

  absl::StatusOr<uint64_t> Register(void* data, uint64_t bytes);
  absl::Status Reserve(const Client& client, uint64_t bytes, absl::Duration timeout);
  // False if the channel ends, the time passes or this thread is interrupted before the daemon has
  // settled so many calls.
  bool AwaitSettled(uint32_t calls, absl::Duration timeout) const;
  absl::Status Lost(absl::StatusCode code, const char* cause) const;

  const std::string address_;
  const absl::Duration default_timeout_;
  const std::shared_ptr<const Doorbell> doorbell_;
  const RingEnds ring_;
  uint64_t ring_address_ = 0;  // For the GPU.
  void* event_ = nullptr;

  std::mutex mutex_;             // Guards this group.
  std::vector<Buffer> buffers_;  // The last is the largest. Earlier calls may name the others.
  std::vector<void*> registered_;
  std::atomic<uint32_t> posted_ = 0;
  std::atomic<Clock::duration> timeout_ = {};  // The longest of the calls that may yet run.

  // For Watch.
  uint32_t settled_seen_ = 0;
  Clock::time_point busy_since_ = Clock::time_point::max();
  std::atomic<bool> overdue_ = false;

  bool end_reported_ = false;  // By TakeFailure.
};

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_CUDA_STREAM_CHANNEL_H_
