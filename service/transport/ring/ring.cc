#include "service/transport/ring/ring.h"

#include <sys/socket.h>
#include <unistd.h>

#include <utility>

#include "absl/strings/str_cat.h"

namespace expertd::service {

Ring::Ring(Daemon& daemon, Lease& lease, const Wakeup& wakeup, v1::RingLayout layout,
           std::shared_ptr<Region> memory)
    : Session(daemon, lease.shared_from_this()),
      wakeup_(&wakeup),
      layout_(layout),
      memory_(std::move(memory)) {}

Ring::~Ring() {
  if (stream_ordered_) layout_.cell(0).withdrawn = 1;
}

void Ring::MakeStreamOrdered() {
  static_assert(CompletionFlag::kDone == v1::RingCell::kAnswered &&
                CompletionFlag::kEarly == v1::RingCell::kNotice);
  stream_ordered_ = true;
  completion_flag_.word = reinterpret_cast<uint32_t*>(&layout_.cell(0).state);
  completion_flag_.failure_flag = reinterpret_cast<uint32_t*>(&layout_.cell(0).failed);
  memory_->LeaveFirstPageToClient();
  for (const std::unique_ptr<Device>& device : daemon().devices) {
    if (!device->replays()) continue;
    absl::StatusOr<Pinning> pinning = device->Pin(layout_.base, sysconf(_SC_PAGESIZE));
    if (pinning.ok()) pinnings_[device.get()] = *std::move(pinning);
  }
}

CompletionFlag* Ring::CompletionFlagFor(const Device& device) {
  return pinnings_.contains(&device) ? &completion_flag_ : nullptr;
}

void Ring::NoteDevice(const Device& device) {
  if (device.is_host()) return;
  calls_in_a_row_ = std::exchange(last_gpu_, &device) == &device ? calls_in_a_row_ + 1 : 1;
}

const Device* Ring::usual_gpu() const {
  // More than a model has layers, so that a client whose layers lie on several GPUs stays put.
  constexpr uint64_t kManyCalls = 128;
  return !busy_ && calls_in_a_row_ >= kManyCalls ? last_gpu_ : nullptr;
}

void Ring::Connect(uint64_t handle, FileDescriptor socket) {
  handle_ = handle;
  socket_ = std::move(socket);
}

bool Ring::Poll(const std::shared_ptr<Ring>& ring) {
  Ring& self = *ring;
  if (self.busy_) return false;
  const v1::RingLayout& layout = self.layout_;
  const uint32_t number = layout.cell(self.head_).state;
  if (!v1::RingCell::IsCall(number)) return false;
  // Its client learns from the cell that a call came after the end.
  if (self.stream_ordered_ && self.Abandoned()) return false;
  self.busy_.store(true, std::memory_order_relaxed);
  self.self_ = ring;
  ++self.daemon().in_flight;
  const absl::Status read = self.Read(number - 1);
  if (self.stream_ordered_) {
    self.completion_flag_.handed_over = false;
    ++layout.header().taken;
    layout.cell(0).failed.store(0, std::memory_order_relaxed);
    layout.cell(0).state.store(0, std::memory_order_release);
  }
  read.ok() ? self.Execute(self.request_) : self.Refuse(read.code(), std::string(read.message()));
  return true;
}

absl::Status Ring::Read(uint32_t index) {
  if (index >= layout_.entries) {
    return absl::InvalidArgumentError(
        absl::StrCat("the cell names entry ", index, ", but the ring has ", layout_.entries));
  }
  v1::RingEntry& entry = layout_.entry(index);
  const uint32_t bytes = entry.request_bytes.load(std::memory_order_relaxed);
  if (bytes > layout_.message_bytes) {
    return absl::InvalidArgumentError(absl::StrCat(
        "request_bytes is ", bytes, ", but an entry has room for ", layout_.message_bytes));
  }
  request_.assign(entry.request(), bytes);
  return absl::OkStatus();
}

void Ring::DrainSocket() {
  char bell = 0;
  recv(socket_.get(), &bell, 1, MSG_DONTWAIT);
}

void Ring::HangUp() {
  hung_up_ = true;
  lease().Release<Ring>("ring", handle_).IgnoreError();
}

bool Ring::Abandoned() const { return hung_up_ || layout_.cell(head_).withdrawn != 0; }

bool Ring::Begin() {
  if (!stream_ordered_) layout_.header().running = 1;
  return !Abandoned();
}

void Ring::Refuse(absl::StatusCode code, std::string message) {
  v1::ExecuteResponse response;
  response.set_code(static_cast<int>(code));
  response.set_message(std::move(message));
  Answer(response);
}

void Ring::Answer(const v1::ExecuteResponse& response) {
  const size_t bytes = response.ByteSizeLong();
  if (bytes > layout_.message_bytes && response.code() != 0) {
    return Refuse(static_cast<absl::StatusCode>(response.code()),
                  response.message().substr(0, kLeastMessageBytes / 2));
  }
  if (bytes > layout_.message_bytes) {
    return Refuse(absl::StatusCode::kResourceExhausted,
                  absl::StrCat("the reply has ", bytes, " bytes, but a cell has room for ",
                               layout_.message_bytes));
  }
  const std::shared_ptr<Ring> self = std::move(self_);
  stream_ordered_ ? Settle(response) : WriteAnswer(response);
  head_ = (head_ + 1) % layout_.cells;
  const v1::RingCell& next = layout_.cell(head_);
  busy_ = false;
  // The client's wake-up for its next call may have come while the ring was busy.
  const Wakeup& wakeup = *wakeup_;
  if (wakeup.armed && v1::RingCell::IsCall(next.state)) wakeup.Send();
  --daemon().in_flight;
}

void Ring::WriteAnswer(const v1::ExecuteResponse& response) {
  v1::RingCell& cell = layout_.cell(head_);
  response.SerializeWithCachedSizesToArray(reinterpret_cast<uint8_t*>(cell.reply()));
  layout_.header().running.store(0, std::memory_order_release);
  cell.state = v1::RingCell::kAnswered + response.GetCachedSize();
  if (layout_.header().client_asleep != 0) send(socket_.get(), "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

void Ring::Settle(const v1::ExecuteResponse& response) {
  v1::RingHeader& header = layout_.header();
  v1::RingCell& cell = layout_.cell(0);
  if (response.code() != 0 && header.failure_bytes == 0) {
    response.SerializeWithCachedSizesToArray(reinterpret_cast<uint8_t*>(cell.reply()));
    header.failure_bytes = response.GetCachedSize();
  }
  if (!completion_flag_.handed_over) {
    if (response.code() != 0) cell.failed = 1;
    cell.state = v1::RingCell::kAnswered;
  } else if (response.code() == static_cast<int>(absl::StatusCode::kUnavailable)) {
    cell.withdrawn = 1;  // The device has failed, before or after it set the completion flag.
  }
  ++header.settled;
}

}  // namespace expertd::service
