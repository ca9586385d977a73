#include "service/cache/expert_cache.h"

#include <pthread.h>
#include <sys/prctl.h>

#include <algorithm>
#include <functional>
#include <utility>

#include "common/spinner.h"
#include "kernels/abi/base/image.h"
#include "service/base/status.h"
#include "service/base/threads.h"
#include "spdlog/spdlog.h"

namespace expertd::service {
namespace {

using std::chrono_literals::operator""us;
using std::chrono_literals::operator""ms;

constexpr Clock::duration kCheckEvery = 10ms;  // For frontends that have gone.
constexpr Clock::duration kSpareLife = 2000ms;
// A GPU cannot wake a thread. So the thread naps for a sixteenth of the time that it has been idle.
constexpr Clock::duration kShortestNap = 20us, kLongestNap = 8ms;

}  // namespace

absl::StatusOr<std::unique_ptr<ExpertCache>> ExpertCache::Create(Device& gpu,
                                                                 std::shared_ptr<Device> cpu,
                                                                 const Options& options) {
  std::unique_ptr<ExpertCache> cache(new ExpertCache(gpu, std::move(cpu), options));
  const uint64_t image_bytes = ImageBytes(options.spec);
  EXPERTD_ASSIGN_OR_RETURN(cache->slots_, gpu.Allocate(options.shape.slots * image_bytes,
                                                       {.exported = options.exported}));
  for (const int64_t number : options.layers) {
    // Whole pages, at any page size.
    EXPERTD_ASSIGN_OR_RETURN(Buffer images, cache->cpu_->Allocate(RoundUp(
                                                options.spec.experts * image_bytes, 64 << 10)));
    EXPERTD_ASSIGN_OR_RETURN(Experts experts,
                             cache->cpu_->PlaceExperts(options.spec, images.data()));
    cache->layers_.push_back({number, std::move(images), std::move(experts)});
  }
  return cache;
}

HostLayer& ExpertCache::Find(int64_t layer) {
  return *std::ranges::find(layers_, layer, &HostLayer::number);
}

absl::Status ExpertCache::Pin(int64_t layer) {
  HostLayer& host = Find(layer);
  EXPERTD_ASSIGN_OR_RETURN(host.pinning, gpu_.Pin(host.images.data(), host.images.bytes()));
  return absl::OkStatus();
}

absl::Status ExpertCache::Start() {
  EXPERTD_ASSIGN_OR_RETURN(worker_, CpuWorker::Start(*cpu_, kSpin));
  EXPERTD_ASSIGN_OR_RETURN(Stream link, gpu_.CreateStream());
  dispatcher_.emplace(Dispatcher::Parts{options_.shape, layers_, slots_.data(), std::move(link),
                                        *worker_, options_.stream_tokens,
                                        options_.batch_invariant});
  EXPERTD_ASSIGN_OR_RETURN(
      thread_, StartThread("the expert cache", std::bind_front(&ExpertCache::Serve, this)));
  return absl::OkStatus();
}

void ExpertCache::Serve(const std::stop_token& stop) {
  pthread_setname_np(pthread_self(), "cache");
  prctl(PR_SET_TIMERSLACK, 1000);  // In nanoseconds. The default is longer than a short nap.
  Spinner spinner(kSpin);
  Clock::time_point active, checked;
  while (!stop.stop_requested()) {
    std::unique_lock lock(mutex_);
    const absl::StatusOr<bool> changed = dispatcher_->Poll();
    if (!changed.ok()) {
      spdlog::error("{}: the expert cache cannot fetch: {}", gpu_.name(),
                    std::string(changed.status().message()));
    }
    const Clock::time_point now = Clock::now();
    progress_ = dispatcher_->copying_since().value_or(now);
    if (std::exchange(woken_, false) || changed.value_or(true) || dispatcher_->busy()) active = now;
    if (changed.value_or(true)) {
      spinner.Reset();
      continue;
    }
    std::unique_ptr<OwnMailbox> needless;
    if (now - checked > kCheckEvery) {
      dispatcher_->CloseAbandoned();
      if (spares_.size() > 1 && now - all_borrowed_ > kSpareLife) {
        needless = std::move(spares_.back());
        spares_.pop_back();
      }
      checked = now;
    }
    lock.unlock();
    needless = nullptr;
    if (spinner.Spin()) continue;
    lock.lock();
    if (spares_.size() <= 1 && dispatcher_->mailboxes() == spares_.size() && !dispatcher_->busy()) {
      wakeup_.wait(lock, stop, [this] { return woken_; });
    } else {
      wakeup_.wait_for(lock, stop, std::clamp((now - active) / 16, kShortestNap, kLongestNap),
                       [this] { return woken_; });
    }
  }
}

void ExpertCache::Wake() {
  {
    const std::lock_guard lock(mutex_);
    woken_ = true;
  }
  wakeup_.notify_one();
}

CacheCounts ExpertCache::Counts() const {
  const std::lock_guard lock(mutex_);
  return dispatcher_->Counts();
}

absl::StatusOr<std::shared_ptr<Mailbox>> ExpertCache::OpenMailbox(Lease* lease) {
  EXPERTD_ASSIGN_OR_RETURN(std::shared_ptr<Mailbox> mailbox,
                           Mailbox::Create(options_.shape, lease));
  {
    const std::lock_guard lock(mutex_);
    dispatcher_->Add(mailbox);
  }
  Wake();
  return mailbox;
}

absl::StatusOr<std::unique_ptr<ExpertCache::OwnMailbox>> ExpertCache::BorrowMailbox() {
  {
    const std::lock_guard lock(mutex_);
    if (spares_.size() <= 1) all_borrowed_ = Clock::now();
    if (!spares_.empty()) {
      std::unique_ptr<OwnMailbox> spare = std::move(spares_.back());
      spares_.pop_back();
      return spare;
    }
  }
  EXPERTD_ASSIGN_OR_RETURN(std::shared_ptr<Mailbox> mailbox, OpenMailbox(nullptr));
  auto own = std::make_unique<OwnMailbox>();
  own->mailbox = mailbox;
  EXPERTD_ASSIGN_OR_RETURN(own->pinning,
                           gpu_.Pin(&mailbox->head(), mailbox->region().mapped_bytes()));
  return own;
}

void ExpertCache::ReturnMailbox(std::unique_ptr<OwnMailbox> own) {
  const std::lock_guard lock(mutex_);
  spares_.push_back(std::move(own));
}

}  // namespace expertd::service
