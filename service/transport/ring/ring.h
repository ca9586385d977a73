// The daemon's side of one ring. proto/expertd/v1/ring.h gives the protocol.

#ifndef EXPERTD_SERVICE_TRANSPORT_RING_RING_H_
#define EXPERTD_SERVICE_TRANSPORT_RING_RING_H_

#include <atomic>
#include <map>
#include <memory>
#include <string>

#include "proto/expertd/v1/ring.h"
#include "service/base/file_descriptor.h"
#include "service/handlers/session.h"
#include "service/transport/ring/wakeup.h"

namespace expertd::service {

inline constexpr int64_t kLeastMessageBytes = 1024;

// Its lease owns it, and so does the call that it runs. It trusts nothing in its memory.
class Ring final : Session {
 public:
  Ring(Daemon& daemon, Lease& lease, const Wakeup& wakeup, v1::RingLayout layout,
       std::shared_ptr<Region> memory);
  ~Ring();

  // Call it before Connect. It pins the cell, which may block.
  void MakeStreamOrdered();
  bool stream_ordered() const { return stream_ordered_; }

  // Once, before it is polled. `handle` is the ring's in its lease.
  void Connect(uint64_t handle, FileDescriptor socket);

  // The rest is for the thread that polls.

  // Starts the next call if there is one and none runs, and says whether it did.
  static bool Poll(const std::shared_ptr<Ring>& ring);
  // The GPU that has run its latest calls, if they are many, and if no call runs now.
  const Device* usual_gpu() const;
  // Another thread is to poll it.
  void MoveTo(const Wakeup& wakeup) { wakeup_ = &wakeup; }
  void SetAsleep(bool asleep) { layout_.header().daemon_asleep = asleep; }
  void DrainSocket();
  // The client has closed the socket.
  void HangUp();

 private:
  bool Abandoned() const;
  bool Begin() override;
  void NoteDevice(const Device& device) override;
  void Answer(const v1::ExecuteResponse& response) override;
  CompletionFlag* CompletionFlagFor(const Device& device) override;
  absl::Status Read(uint32_t index);
  void Refuse(absl::StatusCode code, std::string message);
  void WriteAnswer(const v1::ExecuteResponse& response);
  void Settle(const v1::ExecuteResponse& response);

  std::atomic<const Wakeup*> wakeup_;
  const v1::RingLayout layout_;
  const std::shared_ptr<Region> memory_;
  bool stream_ordered_ = false;
  std::map<const Device*, Pinning> pinnings_;  // For each device that can set the completion flag.
  uint64_t handle_ = 0;
  FileDescriptor socket_;  // Closes before the memory goes.
  std::atomic<bool> hung_up_ = false;

  // While it is set, only the running call touches the members below.
  std::atomic<bool> busy_ = false;
  std::shared_ptr<Ring> self_;
  uint32_t head_ = 0;
  std::string request_;
  const Device* last_gpu_ = nullptr;
  uint64_t calls_in_a_row_ = 0;  // On that GPU.
  CompletionFlag completion_flag_;
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_TRANSPORT_RING_RING_H_
