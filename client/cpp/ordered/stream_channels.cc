#include "client/cpp/ordered/stream_channels.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <thread>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "client/cpp/base/interrupt.h"
#include "client/cpp/base/macros.h"
#include "client/cpp/cuda/capture.h"
#include "client/cpp/cuda/poisoner.h"
#include "client/cpp/cuda/stream_channel.h"
#include "client/cpp/mapped/graph_keeper.h"
#include "client/cpp/mapped/mapped_launches.h"
#include "common/start_thread.h"

namespace expertd {
inline namespace api {

// Whose calls a channel carries. They never overlap, so they can share its cell and its buffer.
struct ChannelUser {
  int ordinal = 0;
  uint64_t stream = 0;
  std::optional<uint64_t> capture;

  bool operator==(const ChannelUser&) const = default;
};

struct ChannelUse {
  std::shared_ptr<StreamChannel> channel;
  ChannelUser user;
  int callers = 0;       // Threads that are enqueuing on it.
  uint64_t version = 0;  // It changes with each call and each new user.
  bool lent = false;  // Its stream records an event after each call, so that the channel can go to
                      // another once that has passed.
  // For a capture:
  std::weak_ptr<void> graph;  // It expires with the graph's last copy and launch.
  uint32_t entries = 0;
};

namespace {

constexpr std::chrono::milliseconds kWatchEvery{20};
// So many of a GPU's streams keep their channels for good, which spares most programs an event
// after each call.
constexpr int kKeptChannels = 2;

constexpr char kEarlierCall[] = "expertd/earlier-call";  // A Status payload.

// CUDA cannot be called when it reports the end of a graph. So the channels of closed clients'
// graphs wait here for a later Close.
void Retire(std::vector<ChannelUse> uses) {
  static std::mutex mutex;
  static auto& retired = *new std::vector<ChannelUse>;
  const std::lock_guard lock(mutex);
  std::ranges::move(uses, std::back_inserter(retired));
  std::erase_if(retired, [](const ChannelUse& one) { return one.graph.expired(); });
}

// `graph` is null unless the stream is capturing.
absl::Status Identify(const CudaDriver& cuda, const CudaStream& stream, ChannelUser& user,
                      void*& graph) {
  std::optional<Capture> capture;
  EXPERTD_CLIENT_ASSIGN(capture, CaptureOf(cuda, stream.handle));
  user.ordinal = stream.ordinal;
  if (!capture) return cuda.Check(cuda.stream_get_id(stream.handle, &user.stream), "cuStreamGetId");
  user.stream = reinterpret_cast<uint64_t>(stream.handle);
  user.capture = capture->id;
  graph = capture->graph;
  return absl::OkStatus();
}

}  // namespace

class CudaStreamChannels::State {
 public:
  explicit State(Connection& connection) : connection_(connection), mapped_(connection) {}

  absl::Status Enqueue(const OrderedCall& call) {
    std::shared_ptr<const Doorbell> doorbell;
    EXPERTD_CLIENT_ASSIGN(doorbell, DoorbellOf(call.stream.ordinal));
    return doorbell->context().Run([&]() -> absl::Status {
      ChannelUser user;
      void* graph = nullptr;
      EXPERTD_CLIENT_TRY(Identify(doorbell->context().cuda(), call.stream, user, graph));
      Doorbell::Fills poisons;
      for (const auto& [name, tensor, message] : call.outputs) {
        EXPERTD_CLIENT_TRY(poisoner_.Cover(name, tensor, doorbell->words(), poisons));
      }
      std::optional<Claim> claim;
      while (!(claim = Find(user))) {
        EXPERTD_CLIENT_TRY(Assign(doorbell, user, graph, call.timeout));
      }
      absl::Status status = claim->channel->Enqueue(call, poisons, claim->entry);
      if (claim->lent) status.Update(claim->channel->Mark(call.stream));
      const std::lock_guard lock(mutex_);
      const auto use = std::ranges::find(uses_, claim->channel, &ChannelUse::channel);
      if (use != uses_.end()) --use->callers;
      return status;
    });
  }

  // For a call of this thread, whose failure another may find before the launch has returned.
  MappedLaunches& BeginMapped() {
    const std::lock_guard lock(mutex_);
    owed_.try_emplace(std::this_thread::get_id());
    used_ = true;
    return mapped_;
  }

  // `for_op` says that the check precedes an op, and is not Client::Check.
  absl::Status Check(bool for_op) {
    const std::lock_guard checking(checking_);
    const std::thread::id self = std::this_thread::get_id();
    absl::Status failure = std::exchange(unreported_, {});
    failure.Update(mapped_.mapper().TakeFailure());
    {
      const std::lock_guard lock(mutex_);
      for (const auto& [ordinal, doorbell] : doorbells_) doorbell->any_poisoned() = 0;
    }
    for (const ChannelUse& one : Uses()) {
      absl::Status taken = one.channel->TakeFailure();
      if (absl::IsCancelled(taken) && Interrupted()) {
        // What has been found is left for the next check, or the next op.
        unreported_.Update(failure);
        const std::lock_guard lock(mutex_);
        for (const auto& [ordinal, doorbell] : doorbells_) doorbell->any_poisoned() = 1;
        return taken;
      }
      failure.Update(taken);
    }
    const std::lock_guard lock(mutex_);
    if (closed_) return ClosedError();
    for (auto& [thread, owed] : owed_) owed.Update(failure);
    const auto own = owed_.extract(self);
    if (own) failure = own.mapped();
    if (for_op) {
      if (!failure.ok() && raised_.ok()) raised_ = failure, raised_on_ = self;
    } else if (const absl::Status raised = std::exchange(raised_, {}); raised_on_ != self) {
      failure.Update(raised);
    }
    return failure;
  }

  bool MayOweFailure() {
    if (!used_.load(std::memory_order_relaxed)) return false;
    if (mapped_.mapper().has_failure()) return true;
    const std::lock_guard lock(mutex_);
    const auto own = owed_.find(std::this_thread::get_id());
    return (own != owed_.end() && !own->second.ok()) ||
           std::ranges::any_of(doorbells_,
                               [](const auto& one) { return one.second->any_poisoned() != 0; });
  }

  Poisoner& poisoner() { return poisoner_; }
  MappedLaunches& mapped() { return mapped_; }

  void Drain() {
    for (const ChannelUse& one : Uses()) {
      if (!one.user.capture) one.channel->Drain(kReleaseTimeout);
    }
    GraphKeeper::OfRegions().Sweep();
  }

  void Close() {
    std::unique_lock lock(mutex_);
    if (std::exchange(closed_, true)) return;
    const auto doorbells = std::exchange(doorbells_, {});
    lock.unlock();
    for (const auto& [ordinal, doorbell] : doorbells)
      doorbell->context().Synchronize().IgnoreError();
    watcher_ = {};
    lock.lock();
    std::vector<ChannelUse> ended = std::exchange(uses_, {});
    lock.unlock();
    for (const ChannelUse& one : ended) one.channel->End();
    if (!ended.empty()) Retire(std::move(ended));
    mapped_.mapper().Close();
    GraphKeeper::OfRegions().Sweep();
    GraphKeeper::OfLayers().Sweep();
  }

 private:
  // One call's hold on a channel, which is neither dropped nor given away meanwhile.
  struct Claim {
    std::shared_ptr<StreamChannel> channel;
    bool lent;
    std::optional<uint32_t> entry;  // Set aside for a captured call.
  };

  std::vector<ChannelUse> Uses() {
    const std::lock_guard lock(mutex_);
    return uses_;
  }

  absl::StatusOr<std::shared_ptr<const Doorbell>> DoorbellOf(int ordinal) {
    std::unique_lock lock(mutex_);
    if (const auto known = doorbells_.find(ordinal); known != doorbells_.end())
      return known->second;
    lock.unlock();
    const auto context = CudaContext::Retain(ordinal);
    if (!context.ok()) return context.status();
    const bool mps = (*context)->UnderMps().value_or(false);  // Known from CUDA 12.3 on.
    const Doorbell::Options options = {.spins = mps, .sm_90 = mps && (*context)->Generation() >= 9};
    const auto doorbell = Doorbell::Create(*context, options);
    if (!doorbell.ok()) return doorbell.status();
    const std::lock_guard again(mutex_);
    if (closed_) return ClosedError();
    if (!watcher_.joinable()) {
      EXPERTD_CLIENT_ASSIGN(watcher_, StartThread("watching stream-ordered calls",
                                                  std::bind_front(&State::Watch, this)));
    }
    used_ = true;
    return doorbells_.emplace(ordinal, *doorbell).first->second;
  }

  std::optional<Claim> Find(const ChannelUser& user) {
    const std::lock_guard lock(mutex_);
    owed_.try_emplace(std::this_thread::get_id());
    for (ChannelUse& one : uses_) {
      if (one.user != user || one.channel->ended() || one.entries == StreamChannel::kEntries)
        continue;
      ++one.callers;
      ++one.version;
      return Claim{one.channel, one.lent,
                   user.capture ? std::optional(one.entries++) : std::nullopt};
    }
    return std::nullopt;
  }

  absl::Status Assign(const std::shared_ptr<const Doorbell>& doorbell, const ChannelUser& user,
                      void* graph, Timeout timeout) {
    ChannelUse made = {.user = user};
    if (user.capture) {
      EXPERTD_CLIENT_ASSIGN(made.graph, FollowGraph(doorbell->context().cuda(), graph));
    } else {
      DropEnded();
      made.lent = std::ranges::count_if(Uses(), [&](const ChannelUse& one) {
                    return one.user.ordinal == user.ordinal && !one.user.capture && !one.lent;
                  }) >= kKeptChannels;
    }
    if (Inherit(made)) return absl::OkStatus();
    const absl::Duration limit = timeout.value_or(connection_.options().timeout);
    EXPERTD_CLIENT_ASSIGN(made.channel, StreamChannel::Open(connection_, doorbell, limit));
    const std::lock_guard lock(mutex_);
    if (closed_) return ClosedError();
    uses_.push_back(made);
    return absl::OkStatus();
  }

  // Under mutex_. Finds the entry of which `seen` is an earlier copy, unless its channel was in a
  // call then or has been since.
  std::vector<ChannelUse>::iterator Untouched(const ChannelUse& seen) {
    return std::ranges::find_if(uses_, [&](const ChannelUse& one) {
      return one.channel == seen.channel && one.version == seen.version && seen.callers == 0;
    });
  }

  // Gives `heir` the channel of a graph that has gone, or of a stream that is past its calls. A
  // failure that has not been checked stays in the channel.
  bool Inherit(ChannelUse heir) {
    for (const ChannelUse& seen : Uses()) {
      if (seen.user.ordinal != heir.user.ordinal || seen.channel->ended()) continue;
      if (!(seen.user.capture ? seen.graph.expired() : seen.lent && seen.channel->PastMark()))
        continue;
      const std::lock_guard lock(mutex_);
      const auto use = Untouched(seen);
      if (use == uses_.end()) continue;
      heir.channel = seen.channel;
      heir.version = seen.version + 1;
      heir.channel->Restart();
      *use = heir;
      return true;
    }
    return false;
  }

  // Frees the buffers that went with an earlier daemon. That waits for the GPU.
  void DropEnded() {
    const std::lock_guard checking(checking_);
    for (const ChannelUse& seen : Uses()) {
      if (!seen.channel->ended() || !seen.graph.expired()) continue;
      seen.channel->context().Synchronize().IgnoreError();
      unreported_.Update(seen.channel->TakeFailure());
      const std::lock_guard lock(mutex_);
      if (const auto use = Untouched(seen); use != uses_.end()) uses_.erase(use);
    }
  }

  // It calls nothing that could wait for a stream, nor may it be the last to hold a channel.
  void Watch(const std::stop_token& stop) {
    std::condition_variable_any never;
    std::unique_lock lock(mutex_);
    while (!never.wait_for(lock, stop, kWatchEvery, [&] { return stop.stop_requested(); })) {
      for (const ChannelUse& one : uses_) one.channel->Watch();
    }
  }

  Connection& connection_;
  MappedLaunches mapped_;
  Poisoner poisoner_;
  std::atomic<bool> used_ = false;
  // Taken before mutex_. A signal handler may check while its thread waits in a check.
  std::recursive_mutex checking_;
  absl::Status unreported_;  // Guarded by checking_, as are the next two.
  // A failure that an op has given to one thread. Another may be about to check those results.
  absl::Status raised_;
  std::thread::id raised_on_;

  std::mutex mutex_;  // Guards the rest. It is never held while CUDA is called.
  bool closed_ = false;
  std::map<int, std::shared_ptr<const Doorbell>> doorbells_;
  std::vector<ChannelUse> uses_;
  // For each thread that has called since it last checked, a failure that another has found.
  std::map<std::thread::id, absl::Status> owed_;
  std::jthread watcher_;
};

std::unique_ptr<StreamChannels> CudaStreamChannels::Make(Connection& connection) {
  return std::make_unique<CudaStreamChannels>(connection);
}

CudaStreamChannels::CudaStreamChannels(Connection& connection)
    : state_(std::make_unique<State>(connection)) {}

CudaStreamChannels::~CudaStreamChannels() {
  if (owner_.forked()) std::ignore = state_.release();
}

absl::Status CudaStreamChannels::Enqueue(const OrderedCall& call) {
  return owner_.forked() ? ForkedError() : state_->Enqueue(call);
}

absl::StatusOr<bool> CudaStreamChannels::LaunchMapped(const LayerRef& layer, MappedOp& op,
                                                      const CallOptions& options) {
  if (owner_.forked()) return ForkedError();
  return state_->BeginMapped().Launch(layer, op, options);
}

absl::Status CudaStreamChannels::LaunchIndexer(IndexerCall call, const CallOptions& options) {
  return owner_.forked() ? ForkedError() : state_->BeginMapped().LaunchIndexer(call, options);
}

absl::StatusOr<bool> CudaStreamChannels::MapLayer(const LayerRef& layer, int ordinal,
                                                  Timeout timeout) {
  if (owner_.forked()) return ForkedError();
  return state_->mapped().Map(layer, ordinal, timeout);
}

absl::Status CudaStreamChannels::Check() {
  return owner_.forked() ? ForkedError() : state_->Check(/*for_op=*/false);
}

absl::Status CudaStreamChannels::CheckEarlierCalls() {
  if (owner_.forked() || !state_->MayOweFailure()) return absl::OkStatus();
  absl::Status earlier = state_->Check(/*for_op=*/true);
  if (earlier.ok()) return earlier;
  absl::Status status(earlier.code(),
                      absl::StrCat("an earlier stream-ordered call failed: ", earlier.message()));
  status.SetPayload(kEarlierCall, absl::Cord());
  return status;
}

bool IsEarlierFailure(const absl::Status& status) {
  return status.GetPayload(kEarlierCall).has_value();
}

void CudaStreamChannels::AddRegion(const Region& region, std::shared_ptr<const void> mapping) {
  if (owner_.forked()) return;
  state_->poisoner().Add(region);
  if (const std::optional<int> ordinal = region.cuda_ordinal()) {
    state_->mapped().AddRegion(region.id(), {*ordinal, static_cast<char*>(region.data()),
                                             region.bytes(), std::move(mapping)});
  }
}

void CudaStreamChannels::RemoveRegion(const Region& region) {
  if (owner_.forked()) return;
  state_->poisoner().Remove(region);
  state_->mapped().RemoveRegion(region.id());
}

void CudaStreamChannels::Drain() {
  if (!owner_.forked()) state_->Drain();
}

void CudaStreamChannels::Close() {
  if (!owner_.forked()) state_->Close();
}

}  // namespace api
}  // namespace expertd
