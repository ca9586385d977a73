#include "service/engine/long_run.h"

#include <pthread.h>

#include <utility>

#include "service/base/status.h"
#include "service/base/threads.h"

namespace expertd::service {
namespace {

// Enough grids to keep a GPU busy, and few enough that a piece ends soon after its time.
constexpr size_t kGridsAhead = 3;

constexpr std::chrono::microseconds kMeanwhileEvery{100};

}  // namespace

absl::StatusOr<std::shared_ptr<LongRun>> LongRun::Create(Device& device,
                                                         std::atomic<Clock::time_point>& progress) {
  EXPERTD_ASSIGN_OR_RETURN(Stream kernels, device.CreateStream());
  std::shared_ptr<LongRun> run(new LongRun(device, std::move(kernels), progress));
  EXPERTD_RETURN_IF_ERROR(run->batch_.Pin());
  EXPERTD_ASSIGN_OR_RETURN(run->thread_,
                           StartThread("a long call", [own = run.get()] { own->Serve(); }));
  return run;
}

LongRun::LongRun(Device& device, Stream kernels, std::atomic<Clock::time_point>& progress)
    : progress_(progress), batch_(device), kernels_(std::move(kernels)) {
  kernels_.Pace(
      {.context = this,
       .due = [](void* run) -> int {
         return Clock::now() >= static_cast<LongRun*>(run)->piece_end_;
       },
       .pause = [](void* run) -> int { return !static_cast<LongRun*>(run)->Pause().ok(); }});
}

LongRun::~LongRun() {
  if (!thread_.joinable()) return;
  {
    const std::lock_guard lock(mutex_);
    turn_ = Turn::kEnd;
  }
  turn_changed_.notify_one();
  thread_.join();
}

void LongRun::Begin(double sample_weight) {
  const JobCost& first = batch_.jobs()[0].job->cost();
  cost_ = {.client = first.client, .connection = first.connection, .tokens = INT64_MAX};
  sample_weight_ = sample_weight;
  began_ = Clock::now();
  on_device_ = {};
  stop_ = absl::OkStatus();
  finished_ = false;
}

absl::Status LongRun::CheckWanted() const {
  absl::Status status;
  for (const QueuedJob& queued : batch_.jobs()) {
    status = queued.job->CheckWanted();
    if (status.ok()) break;
  }
  return status;
}

bool LongRun::RunPiece(const absl::Status& cause, const std::function<void()>& meanwhile) {
  stop_.Update(cause);
  stop_.Update(CheckWanted());
  const Clock::time_point now = Clock::now();
  piece_end_ = now + kPiece;
  PassTurn(Turn::kRun, meanwhile);
  on_device_ += Clock::now() - now;
  return finished_;
}

void LongRun::CompleteJobs(const absl::Status& lost) {
  batch_.Complete(lost.ok() ? stop_ : lost, began_, began_ + on_device_);
}

// Returns when the turn has come back.
void LongRun::PassTurn(Turn to, const std::function<void()>& meanwhile) {
  std::unique_lock lock(mutex_);
  turn_ = to;
  turn_changed_.notify_one();
  const auto back = [&] { return turn_ != to; };
  if (!meanwhile) return turn_changed_.wait(lock, back);
  while (!turn_changed_.wait_for(lock, kMeanwhileEvery, back)) meanwhile();
}

void LongRun::Serve() {
  pthread_setname_np(pthread_self(), "long-call");
  {
    std::unique_lock lock(mutex_);
    turn_changed_.wait(lock, [this] { return turn_ != Turn::kQueue; });
  }
  while (turn_ == Turn::kRun) {
    batch_.Launch(kernels_, sample_weight_, [this] { return Pause(); });
    device_status_.Update(KeepUpWithDevice(0));
    device_status_.Update(batch_.CheckPeers());
    finished_ = true;
    PassTurn(Turn::kQueue);
  }
}

// Waits until the device is at most so many pause points behind.
absl::Status LongRun::KeepUpWithDevice(size_t tokens) {
  EXPERTD_ASSIGN_OR_RETURN(const uint64_t token, kernels_.Record());
  for (tokens_.push_back(token); tokens_.size() > tokens; tokens_.pop_front()) {
    EXPERTD_RETURN_IF_ERROR(kernels_.Await(tokens_.front()));
    progress_ = Clock::now();
  }
  return absl::OkStatus();
}

absl::Status LongRun::Pause() {
  if (!stop_.ok()) return stop_;
  device_status_.Update(KeepUpWithDevice(kGridsAhead));
  if (device_status_.ok() && Clock::now() >= piece_end_) {
    device_status_.Update(KeepUpWithDevice(0));
    PassTurn(Turn::kQueue);
  }
  stop_.Update(device_status_);
  return stop_;
}

}  // namespace expertd::service
