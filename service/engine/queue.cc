#include "service/engine/queue.h"

#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "common/spinner.h"
#include "service/base/status.h"
#include "service/base/threads.h"
#include "spdlog/spdlog.h"

namespace expertd::service {
namespace {

// How long a submitting thread waits for a GPU before it leaves its job to the queue's.
constexpr std::chrono::microseconds kTinyJob{100};

constexpr std::chrono::milliseconds kAskEvery{1};

// A GPU cannot wake the thread, so the thread spins through the pause between two decode steps.
constexpr int kSilentSpins = 20;

// The queue whose driver_ this thread holds.
thread_local const DeviceQueue* driven = nullptr;

ExpertdSignal SignalFor(const Device& device, const Jobs& jobs, uint32_t* done) {
  static_assert(int{EXPERTD_MAX_COMPLETION_FLAGS} >= int{EXPERTD_MAX_SEGMENTS});
  ExpertdSignal signal = {.value = CompletionFlag::kDone, .done = done};
  // A client that spun while it had the device to itself would only hold the work up.
  if (device.info().time_sliced == 0) signal.early_value = CompletionFlag::kEarly;
  for (const QueuedJob& queued : jobs) {
    if (const CompletionFlag* const completion_flag = queued.job->completion_flag())
      signal.flags[signal.flag_count++] = completion_flag->word;
  }
  return signal;
}

}  // namespace

absl::StatusOr<std::unique_ptr<DeviceQueue>> DeviceQueue::Start(Device& device,
                                                                QueueOptions options) {
  EXPERTD_ASSIGN_OR_RETURN(Stream stream, device.CreateStream());
  std::unique_ptr<DeviceQueue> queue(
      new DeviceQueue(device, std::move(stream), std::move(options)));
  queue->bell_ = FileDescriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!queue->bell_.valid()) return absl::ErrnoToStatus(errno, "cannot make a queue's eventfd");
  for (BatchInFlight& current : queue->in_flight_) EXPERTD_RETURN_IF_ERROR(current.batch.Pin());
  EXPERTD_ASSIGN_OR_RETURN(queue->thread_,
                           StartThread(device.name(), [own = queue.get()] { own->Run(); }));
  return queue;
}

DeviceQueue::DeviceQueue(Device& device, Stream stream, QueueOptions options)
    : device_(device),
      options_(std::move(options)),
      signals_(device.replays()),
      scheduler_(options_.merge),
      workspaces_([this] {
        DrainTo(0);
        replays_.Clear();
        return lost_;
      }),
      workspace_(workspaces_.On(device)),
      in_flight_{BatchInFlight{Batch(device)}, BatchInFlight{Batch(device)}},
      stream_(std::move(stream)),
      random_(std::random_device()()) {}

DeviceQueue::~DeviceQueue() {
  if (!thread_.joinable()) return;
  stopping_ = true;
  Wake();
  thread_.join();
}

absl::Status DeviceQueue::Reserve(const std::map<Device*, Reservation>& reservations) {
  std::unique_lock lock(mutex_);
  std::future<absl::Status> result =
      reserves_.emplace_back([&, this] { return workspaces_.Reserve(reservations); }).get_future();
  any_reserves_ = true;
  lock.unlock();
  Wake();
  return result.get();
}

// Not in Collect, which also runs during a piece that is using the workspace.
void DeviceQueue::RunReserves() {
  std::unique_lock lock(mutex_);
  auto reserves = std::exchange(reserves_, {});
  any_reserves_ = false;
  lock.unlock();
  for (auto& reserve : reserves) reserve();
}

void DeviceQueue::Wake() { eventfd_write(bell_.get(), 1); }

void DeviceQueue::Submit(std::shared_ptr<Job> job) {
  if (driven == this) {
    const Clock::time_point now = Clock::now();
    return scheduler_.Add({std::move(job), now}, std::min(now, last_poll_));
  }
  if (RunHere(job)) return;
  {
    const std::lock_guard lock(mutex_);
    pending_.push_back({std::move(job), Clock::now()});
    any_pending_ = true;
  }
  if (asleep_) Wake();
}

bool DeviceQueue::RunHere(std::shared_ptr<Job>& job) {
  if (!job->cost().tiny || driven != nullptr || !asleep_) return false;
  std::unique_lock driving(driver_, std::try_to_lock);
  if (!driving || !scheduler_.empty() || launched_ != completed_) return false;
  const Clock::time_point now = Clock::now();
  // Calls this close together would find the thread spinning, which serves them sooner still.
  if (!device_.is_host() && now - last_completion_ < options_.spin) return false;
  const Clock::time_point shrink =
      workspaces_.shrinks_at();  // The sleeping thread knows only this one.
  driven = this;
  last_poll_ = now;
  Submit(std::move(job));
  Advance();
  if (launched_ != completed_) CompleteOldest(kTinyJob);
  driven = nullptr;
  const bool more =
      launched_ != completed_ || !scheduler_.empty() || workspaces_.shrinks_at() != shrink;
  driving.unlock();
  if (more) Wake();
  return true;
}

void DeviceQueue::Run() {
  pthread_setname_np(pthread_self(), "queue");
  driver_.lock();
  driven = this;
  Spinner spinner(options_.spin);
  const auto restart = [&] {
    const bool silent = options_.source != nullptr && options_.source->silent();
    spinner.Reset(options_.spin * (silent ? kSilentSpins : 1));
  };
  while (true) {
    const bool collected = Collect();
    if (any_reserves_) RunReserves();
    workspaces_.ShrinkIfDue(last_poll_);
    if (Advance() || collected) {
      restart();
    } else if (launched_ != completed_) {
      // A GPU is polled, as a blocking wait ends later than most calls do.
      if (!spinner.Spin()) std::this_thread::yield();
    } else if (stopping_ && scheduler_.empty() && !any_pending_) {
      break;
    } else if (!spinner.Spin() && Sleep()) {
      restart();
    }
  }
  driver_.unlock();
}

bool DeviceQueue::Collect() {
  const bool polled = options_.source != nullptr && !stopping_ && options_.source->Poll();
  last_poll_ = Clock::now();
  if (!any_pending_) return polled;
  {
    const std::lock_guard lock(mutex_);
    collected_.swap(pending_);
    any_pending_ = false;
  }
  for (QueuedJob& queued : collected_) {
    const Clock::time_point arrived = queued.arrived;
    scheduler_.Add(std::move(queued), arrived);
  }
  collected_.clear();
  return true;
}

bool DeviceQueue::Advance() {
  bool advanced = false;
  while (launched_ != completed_ && CompleteOldest({})) advanced = true;
  if (scheduler_.empty() || launched_ - completed_ == kMaxInFlight) return advanced;
  const Clock::time_point now = Clock::now();
  Jobs jobs = scheduler_.Next(now, launched_ == completed_);
  if (jobs.empty()) return advanced;
  if (launched_ == completed_) busy_since_ = now;
  Launch(std::move(jobs));
  if (launched_ == completed_) busy_since_ = Clock::time_point::max();
  // On the host, the thread that waits does the work.
  if (device_.is_host()) DrainTo(0);
  return true;
}

bool DeviceQueue::Sleep() {
  PollSource* const source = stopping_ ? nullptr : options_.source;
  if (source != nullptr) source->Arm();
  asleep_ = true;
  const bool collected = Collect();
  if (!collected) {
    constexpr Clock::duration kForEver = Clock::duration::max();
    Clock::duration most = source == nullptr ? kForEver : source->Nap().value_or(kForEver);
    if (!scheduler_.empty()) most = std::clamp(scheduler_.stands_until() - Clock::now(), {}, most);
    if (workspaces_.shrinks_at() != Clock::time_point::max())
      most = std::clamp(workspaces_.shrinks_at() - Clock::now(), {}, most);
    const timespec timeout = absl::ToTimespec(absl::FromChrono(most));
    pollfd causes[] = {{bell_.get(), POLLIN}, {source == nullptr ? -1 : source->fd(), POLLIN}};
    driver_.unlock();
    ppoll(causes, std::size(causes), most == kForEver ? nullptr : &timeout, nullptr);
    if (eventfd_t rung = 0; causes[0].revents != 0) eventfd_read(bell_.get(), &rung);
    driver_.lock();
    last_poll_ = Clock::now();
  }
  asleep_ = false;
  if (source != nullptr) source->Disarm();
  return collected;
}

void DeviceQueue::Launch(Jobs jobs) {
  for (const std::shared_ptr<LongRun>& run : paused_) {
    if (run == jobs[0].job) return RunPiece(run, jobs);
  }
  for (auto queued = jobs.begin(); queued != jobs.end();) {
    if (const absl::Status wanted = queued->job->CheckWanted(); !wanted.ok()) {
      Refuse(*queued, wanted);
      queued = jobs.erase(queued);
    } else {
      ++queued;
    }
  }
  if (jobs.empty()) return;
  const Seconds slowest = TimeOf(jobs, device_);
  if (slowest > LongRun::kPiece && LaunchLong(jobs, slowest)) return;

  // A launch that waits would keep the batch before it from being completed.
  const bool waits = jobs[0].job->cost().waits;
  DrainTo(waits ? 0 : kMaxInFlight - 1);
  const bool idle = launched_ == completed_;
  if (idle) launched_ = completed_ = 0;
  BatchInFlight& current = in_flight_[launched_ % kMaxInFlight];
  current.batch.Reset(jobs);
  current.token.reset();
  *current.batch.done() = 0;
  const ExpertdSignal signal = SignalFor(device_, jobs, current.batch.done());
  const double sample_weight = SampleWeight();
  // Behind other work, the launches are hidden as they are.
  const bool replayable =
      idle && !waits && jobs.size() == 1 && sample_weight == 0 && signals_ && lost_.ok();
  if (!replayable || !Replay(current)) {
    if (!Prepare(current.batch, jobs)) return;
    Enqueue(current, signal, sample_weight);
    if (replayable) CountForReplay(current, signal);
  }
  for (const QueuedJob& queued : jobs) {
    if (CompletionFlag* const completion_flag = queued.job->completion_flag())
      completion_flag->handed_over = current.signalled;
  }
  current.asked = current.launched;
  ++launched_;
}

double DeviceQueue::SampleWeight() {
  const uint32_t every = options_.sample_every;
  return every != 0 && random_() % every == 0 ? every : 0;
}

bool DeviceQueue::Replay(BatchInFlight& current) {
  const Replays::Replay* const replay = replays_.Find(current.batch.jobs()[0].job);
  if (replay == nullptr) return false;
  current.batch.ResetRecords(replay->stages);
  current.launched = Clock::now();
  if (const absl::Status sent = stream_.Launch(replay->graph); !sent.ok()) {
    if (!absl::IsUnavailable(sent)) return false;
    Lose(sent);  // It has begun, and no completion flag may be set twice.
  }
  current.signalled = true;
  // Only its completion needs this, which has succeeded before with the same arguments.
  workspace_.Fit(current.batch.LayOut(workspace_.data()).value_or(0)).IgnoreError();
  current.batch.FitPeers(workspaces_).IgnoreError();
  return true;
}

void DeviceQueue::Enqueue(BatchInFlight& current, const ExpertdSignal& signal,
                          double sample_weight) {
  current.launched = Clock::now();
  if (launched_ == completed_) busy_since_ = current.launched;
  current.batch.Launch(stream_, sample_weight);
  // A signal is seen sooner than a token, but holds the next batch up for longer.
  current.signalled = signals_ && (launched_ == completed_ || signal.flag_count > 0);
  if (current.signalled) {
    // It may have set the completion flags even so, and they must not be set twice.
    if (const absl::Status sent = stream_.Signal(signal); !sent.ok()) Lose(sent);
    return;
  }
  const absl::StatusOr<uint64_t> token = stream_.Record();
  if (!token.ok()) Lose(token.status());
  current.token = token.value_or(0);
}

void DeviceQueue::CountForReplay(BatchInFlight& current, const ExpertdSignal& signal) {
  replays_.Count(current.batch.jobs()[0].job, current.batch.stage_count(), [&] {
    absl::StatusOr<Graph> graph = stream_.Capture([&] {
      EXPERTD_RETURN_IF_ERROR(current.batch.Repeat(stream_));
      return stream_.Signal(signal);
    });
    if (graph.ok()) return *std::move(graph);
    spdlog::debug("{}: a call gets no graph: {}", device_.name(), graph.status().ToString());
    return Graph();
  });
}

bool DeviceQueue::MayPause(uint64_t connection) const {
  const auto its_own = [&](const auto& run) { return run->cost().connection == connection; };
  return paused_.size() < kMaxPausedRuns &&
         std::ranges::count_if(paused_, its_own) < kMaxPausedRunsPerConnection;
}

bool DeviceQueue::LaunchLong(Jobs& jobs, Seconds slowest) {
  if (!MayPause(jobs[0].job->cost().connection)) {
    // It most likely ends within one piece, and should not wait for calls that take hours.
    if (slowest < 10 * LongRun::kPiece) return false;
    if (jobs.size() == 1) {
      Defer(jobs);
    } else {
      // The others may be short, or have places of their own.
      for (QueuedJob& queued : jobs) Launch({std::move(queued)});
    }
    return true;
  }
  if (spare_run_ == nullptr) {
    absl::StatusOr<std::shared_ptr<LongRun>> made = LongRun::Create(device_, busy_since_);
    if (!made.ok()) {
      spdlog::warn("{}: {}", device_.name(), made.status().ToString());
      return false;
    }
    spare_run_ = *std::move(made);
  }
  DrainTo(0);
  spare_run_->batch().Reset(jobs);
  if (!Prepare(spare_run_->batch(), jobs)) return true;
  spare_run_->Begin(SampleWeight());
  RunPiece(std::move(spare_run_), jobs);
  return true;
}

void DeviceQueue::RunPiece(std::shared_ptr<LongRun> run, const Jobs& turn) {
  DrainTo(0);
  const bool resumed = turn[0].job == run;
  const Clock::time_point began = Clock::now();
  busy_since_ = began;
  // This thread may be the one that polls the rings, also for other devices' calls.
  const bool polls = options_.source != nullptr && !device_.is_host();
  const bool finished =
      run->RunPiece(stopping_ ? absl::UnavailableError("the daemon is stopping") : lost_,
                    polls ? std::function<void()>([this] { Collect(); }) : nullptr);
  last_completion_ = Clock::now();
  if (lost_.ok() && !run->device_status().ok()) Lose(run->device_status());
  scheduler_.Finish(turn, last_completion_ - began, last_completion_);
  for (QueuedJob& queued : std::exchange(deferred_, {})) {
    scheduler_.Add(std::move(queued), last_completion_);
  }
  if (finished) {
    if (resumed) {
      spdlog::debug("{}: a long call ends", device_.name());
      workspaces_.TakeBack(std::exchange(run->workspace, {}));
    }
    std::erase(paused_, run);
    run->CompleteJobs(lost_);
    spare_run_ = std::move(run);
    return;
  }
  if (!resumed) {
    spdlog::debug("{}: a long call pauses", device_.name());
    run->workspace = workspaces_.Lend();
    paused_.push_back(run);
  }
  Collect();  // What arrived during the piece comes before the next.
  scheduler_.Add({std::move(run), last_completion_}, last_completion_);
}

bool DeviceQueue::Prepare(Batch& batch, Jobs& jobs) {
  const absl::Status status = [&]() -> absl::Status {
    EXPERTD_RETURN_IF_ERROR(lost_);
    EXPERTD_ASSIGN_OR_RETURN(const uint64_t bytes, batch.LayOut(workspace_.data()));
    const bool fits = bytes <= workspace_.bytes();
    EXPERTD_RETURN_IF_ERROR(workspace_.Fit(bytes));
    if (!fits) EXPERTD_RETURN_IF_ERROR(batch.LayOut(workspace_.data()).status());
    return batch.FitPeers(workspaces_);
  }();
  if (status.ok()) return true;
  batch.Reset({});
  if (jobs.size() > 1) {
    // The cause may be one job's, or only their sum.
    for (QueuedJob& queued : jobs) Launch({std::move(queued)});
  } else if (absl::IsAborted(status)) {
    Defer(jobs);
  } else {
    Refuse(jobs[0], status);
  }
  return false;
}

// They are tried again after the next piece.
void DeviceQueue::Defer(Jobs& jobs) {
  scheduler_.Finish(jobs, std::nullopt, Clock::now());
  std::ranges::move(jobs, std::back_inserter(deferred_));
}

void DeviceQueue::Refuse(const QueuedJob& queued, const absl::Status& cause) {
  scheduler_.Finish({queued}, std::nullopt, Clock::now());
  queued.job->Complete({.status = cause});
}

absl::StatusOr<bool> DeviceQueue::Await(BatchInFlight& current, std::chrono::nanoseconds timeout) {
  if (!current.signalled) return stream_.Wait(current.token.value_or(0), timeout);
  for (Spinner spinner(timeout);
       !std::atomic_ref(*current.batch.done()).load(std::memory_order_acquire);) {
    const Clock::time_point now = Clock::now();
    if (now - current.asked > kAskEvery) {
      current.asked = now;
      if (!current.token) {
        EXPERTD_ASSIGN_OR_RETURN(current.token, stream_.Record());
      }
      EXPERTD_RETURN_IF_ERROR(stream_.Wait(current.token.value_or(0), {}).status());
    }
    if (timeout == timeout.zero() || !spinner.Spin()) return false;
  }
  return true;
}

bool DeviceQueue::CompleteOldest(std::chrono::nanoseconds timeout) {
  BatchInFlight& current = in_flight_[completed_ % kMaxInFlight];
  if (lost_.ok()) {
    const absl::StatusOr<bool> done = Await(current, timeout);
    if (done.ok() && !*done) return false;
    const absl::Status status = done.ok() ? current.batch.CheckPeers() : done.status();
    if (!status.ok()) Lose(status);
  }
  const Clock::time_point began = std::max(current.launched, last_completion_);
  last_completion_ = Clock::now();
  scheduler_.Finish(current.batch.jobs(), last_completion_ - began, last_completion_);
  current.batch.Complete(lost_, began, last_completion_);
  ++completed_;
  busy_since_ = launched_ == completed_ ? Clock::time_point::max() : last_completion_;
  return true;
}

void DeviceQueue::DrainTo(size_t in_flight) {
  while (launched_ - completed_ > in_flight) CompleteOldest(std::chrono::seconds(1));
}

void DeviceQueue::Lose(const absl::Status& cause) {
  lost_ = absl::UnavailableError(absl::StrCat(device_.name(), " has failed: ", cause.message()));
  options_.on_lost(lost_);
}

}  // namespace expertd::service
