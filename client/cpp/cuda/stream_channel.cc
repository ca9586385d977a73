#include "client/cpp/cuda/stream_channel.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/cpp/base/interrupt.h"
#include "client/cpp/base/macros.h"

namespace expertd {
inline namespace api {
namespace {

constexpr uint32_t kRequestBytes = 1024;
constexpr uint64_t kAlignment = 256;
constexpr uint64_t kSmallestBuffer = 2 << 20;  // A GPU shares no less.
constexpr absl::Duration kLongestWait = absl::Hours(1);
// How long the daemon is given to stop a call that is overdue, before the stream goes on anyway.
constexpr std::chrono::seconds kTimeToStop{1};

uint64_t Padded(uint64_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

// The daemon's name for the GPU, or nothing if the two cannot share its memory.
absl::StatusOr<std::string> SharedDevice(const Client& client, int ordinal, Timeout timeout) {
  const absl::StatusOr<DeviceList> list = client.ListDevices(timeout);
  if (!list.ok()) return list.status();
  for (const DeviceInfo& device : list->devices) {
    if (device.mappable_regions && LocalCudaOrdinal(device).value_or(-1) == ordinal) {
      return device.name;
    }
  }
  return "";
}

}  // namespace

absl::StatusOr<std::shared_ptr<StreamChannel>> StreamChannel::Open(
    Connection& connection, std::shared_ptr<const Doorbell> doorbell, absl::Duration timeout) {
  RingEnds ring;
  EXPERTD_CLIENT_TRY(connection.Reconnecting(timeout, [&](absl::Duration left) -> absl::Status {
    if (!connection.orders_streams()) {
      return absl::FailedPreconditionError(
          absl::StrCat("a stream-ordered call needs a lease and the Unix socket of a daemon that "
                       "takes such calls, and the address is ",
                       connection.options().address));
    }
    const v1::RingLayout sizes = {.cells = 1, .entries = kEntries, .message_bytes = kRequestBytes};
    EXPERTD_CLIENT_ASSIGN(
        ring, OpenRing(connection.ring_source(), sizes, RingKind::kStreamOrdered, left));
    return absl::OkStatus();
  }));
  auto channel = std::make_shared<StreamChannel>(connection, std::move(doorbell), std::move(ring));
  const v1::RingLayout& layout = channel->ring_.layout;
  layout.cell(0).state = v1::RingCell::kAnswered;
  EXPERTD_CLIENT_ASSIGN(channel->ring_address_,
                        channel->Register(layout.base, sysconf(_SC_PAGESIZE)));
  const CudaDriver& cuda = channel->context().cuda();
  EXPERTD_CLIENT_TRY(
      cuda.Check(cuda.event_create(&channel->event_, CudaDriver::kNoTiming), "cuEventCreate"));
  return channel;
}

StreamChannel::StreamChannel(const Connection& connection, std::shared_ptr<const Doorbell> doorbell,
                             RingEnds ring)
    : address_(connection.options().address),
      default_timeout_(connection.options().timeout),
      doorbell_(std::move(doorbell)),
      ring_(std::move(ring)) {}

StreamChannel::~StreamChannel() {
  End();
  if (registered_.empty()) return;
  const auto unregister = [this] {
    context().cuda().context_synchronize();
    for (void* const data : registered_) context().cuda().host_unregister(data);
    if (event_ != nullptr) context().cuda().event_destroy(event_);
    return absl::OkStatus();
  };
  context().Run(unregister).IgnoreError();
}

absl::StatusOr<uint64_t> StreamChannel::Register(void* data, uint64_t bytes) {
  const CudaDriver& cuda = context().cuda();
  EXPERTD_CLIENT_TRY(
      cuda.Check(cuda.host_register(data, bytes, CudaDriver::kDeviceMap), "cuMemHostRegister"));
  registered_.push_back(data);
  uint64_t address = 0;
  EXPERTD_CLIENT_TRY(
      cuda.Check(cuda.host_device_pointer(&address, data, 0), "cuMemHostGetDevicePointer"));
  return address;
}

absl::Status StreamChannel::Reserve(const Client& client, uint64_t bytes, absl::Duration timeout) {
  if (!buffers_.empty() && buffers_.back().region.bytes() >= bytes) return absl::OkStatus();
  RegionOptions options = {.bytes = std::max(std::bit_ceil(bytes), kSmallestBuffer)};
  EXPERTD_CLIENT_ASSIGN(options.device, SharedDevice(client, context().ordinal(), timeout));
  Buffer buffer = {.on_host = options.device.empty()};
  EXPERTD_CLIENT_ASSIGN(buffer.region, client.CreateRegion(options, timeout));
  buffer.address = reinterpret_cast<uint64_t>(buffer.region.data());
  if (buffer.on_host) {
    EXPERTD_CLIENT_ASSIGN(buffer.address, Register(buffer.region.data(), options.bytes));
  }
  buffers_.push_back(std::move(buffer));
  return absl::OkStatus();
}

absl::Status StreamChannel::Enqueue(const OrderedCall& call, absl::Span<const DeviceFill> poisons,
                                    std::optional<uint32_t> entry) {
  const absl::Duration timeout = std::min(call.timeout.value_or(default_timeout_), kLongestWait);
  const std::lock_guard lock(mutex_);
  absl::InlinedVector<DeviceCopy, 8> in, out;
  uint64_t bytes = 0;
  for (const Carried& tensor : call.carried) bytes += Padded(tensor.bytes);
  if (bytes > 0) EXPERTD_CLIENT_TRY(Reserve(*call.client, bytes, timeout));
  for (uint64_t offset = 0; const Carried& tensor : call.carried) {
    tensor.place->set_region(buffers_.back().region.id());
    tensor.place->set_offset(offset);
    const uint64_t own = reinterpret_cast<uint64_t>(tensor.data);
    const uint64_t shared = buffers_.back().address + offset;
    if (tensor.in) in.push_back({shared, own, tensor.bytes});
    if (tensor.out) out.push_back({own, shared, tensor.bytes});
    offset += Padded(tensor.bytes);
  }

  const size_t request_bytes = call.request.ByteSizeLong();
  if (request_bytes > kRequestBytes) {
    return absl::ResourceExhaustedError(absl::StrCat("the request has ", request_bytes,
                                                     " bytes, but a stream-ordered one may have ",
                                                     kRequestBytes));
  }
  if (!entry && !AwaitSettled(posted_ - kEntries + 1, timeout) && !ended()) {
    EXPERTD_CLIENT_TRY(CheckInterrupt());
    return absl::DeadlineExceededError(
        absl::StrCat("the stream has not got past the first of ", kEntries, " earlier calls"));
  }
  const uint32_t index = entry.value_or(posted_ % kEntries);
  v1::RingEntry& slot = ring_.layout.entry(index);
  call.request.SerializeWithCachedSizesToArray(reinterpret_cast<uint8_t*>(slot.request()));
  slot.request_bytes = request_bytes;
  const bool only = entry ? index == 0 : ring_.layout.header().settled == posted_;
  timeout_ = std::max<Clock::duration>(absl::ToChronoNanoseconds(timeout),
                                       only ? Clock::duration() : timeout_.load());

  const bool on_device = bytes > 0 && !buffers_.back().on_host;
  EXPERTD_CLIENT_TRY(doorbell_->Ring(call.stream.handle, in, on_device, ring_address_, index + 1));
  if (!entry) ++posted_;
  if (!entry && ring_.layout.header().daemon_asleep != 0) ring_.Wake();
  absl::Status waits = doorbell_->Wait(call.stream.handle, out, on_device, ring_address_, poisons);
  if (!waits.ok()) End();  // The next call could overtake this one.
  return waits;
}

absl::Status StreamChannel::Mark(const CudaStream& stream) {
  const CudaDriver& cuda = context().cuda();
  absl::Status marked = cuda.Check(cuda.event_record(event_, stream.handle), "cuEventRecord");
  if (!marked.ok()) End();  // It would pass for idle.
  return marked;
}

bool StreamChannel::PastMark() const { return context().cuda().event_query(event_) == 0; }

bool StreamChannel::AwaitSettled(uint32_t calls, absl::Duration timeout) const {
  const auto settled = [&] {
    return static_cast<int32_t>(ring_.layout.header().settled - calls) >= 0;
  };
  if (settled()) return true;
  const absl::Time deadline = absl::Now() + timeout;
  for (Spinner spinner(ring_.spin); !ended() && !settled() && absl::Now() < deadline;) {
    if (spinner.Spin()) continue;
    if (Interrupted()) break;
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
  return settled();
}

void StreamChannel::Drain(absl::Duration timeout) const {
  // A release follows, which would fail the calls that are left.
  const InterruptScope uninterrupted([] { return false; });
  AwaitSettled(posted_, timeout);
}

void StreamChannel::Watch() {
  if (ring_.layout.header().client_gave_up != 0) return End();  // The daemon frees the ring.
  if (ended()) return;
  const v1::RingHeader& header = ring_.layout.header();
  if (overdue_) {
    if (header.taken == header.settled || Clock::now() - busy_since_ > kTimeToStop) End();
    return;
  }
  if (pollfd end = {ring_.socket->get(), POLLRDHUP}; poll(&end, 1, 0) > 0) return End();
  const uint32_t state = ring_.layout.cell(0).state;
  const uint32_t settled = header.settled;
  const Clock::time_point now = Clock::now();
  if (state >= v1::RingCell::kAnswered && header.taken == settled) {
    busy_since_ = Clock::time_point::max();
  } else if (std::exchange(settled_seen_, settled) != settled || now < busy_since_) {
    busy_since_ = now;
  } else if (now - busy_since_ > timeout_.load()) {
    // The daemon is told first, or it could write the outputs after the stream has filled them.
    overdue_ = true;
    busy_since_ = now;
    shutdown(ring_.socket->get(), SHUT_RDWR);
  }
}

void StreamChannel::End() const {
  ring_.layout.cell(0).withdrawn = 1;
  shutdown(ring_.socket->get(), SHUT_RDWR);
}

absl::Status StreamChannel::TakeFailure() {
  v1::RingHeader& header = ring_.layout.header();
  const bool poisoned = Doorbell::Poisoned(header).exchange(0) != 0;
  // The device releases the stream before the daemon has read the call's status.
  if (!AwaitSettled(header.taken, absl::InfiniteDuration()) && !ended()) {
    if (poisoned) Doorbell::Poisoned(header) = 1;
    return CheckInterrupt();
  }
  if (overdue_ && poisoned) End();
  // After the end, the daemon's answer to the call that was given up is no news.
  const bool news = !std::exchange(end_reported_, end_reported_ || (poisoned && ended()));
  if (const uint32_t bytes = header.failure_bytes; bytes != 0 && news) {
    v1::ExecuteResponse reply;
    const bool parsed =
        bytes <= kRequestBytes && reply.ParseFromArray(ring_.layout.cell(0).reply(), bytes);
    header.failure_bytes = 0;
    if (!parsed || reply.code() == 0) return absl::InternalError("a failure cannot be parsed");
    absl::Status failure(static_cast<absl::StatusCode>(reply.code()), reply.message());
    if (!overdue_ || !absl::IsDeadlineExceeded(failure)) return failure;
  }
  // On a ring that has not ended, the poison was for a failure that has been taken already.
  if (!poisoned || !ended()) return absl::OkStatus();
  if (news && header.client_gave_up != 0) {
    return Lost(absl::StatusCode::kDeadlineExceeded, "a stream-ordered call's last kernel stalled");
  }
  if (news && overdue_) {
    return Lost(absl::StatusCode::kDeadlineExceeded, "a stream-ordered call's deadline passed");
  }
  return Lost(absl::StatusCode::kUnavailable, "the ring of a stream-ordered call has ended");
}

absl::Status StreamChannel::Lost(absl::StatusCode code, const char* cause) const {
  return NoAnswer(
      code, address_,
      absl::StrCat(cause,
                   ", so its outputs are NaN or -1. A CUDA graph with such calls is stale "
                   "after a timeout or a restart of the daemon: capture it again"));
}

}  // namespace api
}  // namespace expertd
