#include "service/cache/cpu_worker.h"

#include <pthread.h>

#include <algorithm>
#include <functional>
#include <utility>

#include "common/spinner.h"
#include "kernels/ops/status_record.h"
#include "kernels/ops/tensor.h"
#include "service/base/status.h"
#include "service/base/threads.h"
#include "service/engine/cost.h"

namespace expertd::service {
namespace {

// A larger scratch is a prefill's. It is given back when the thread has been idle for a while.
constexpr uint64_t kKeptScratchBytes = 16 << 20;
constexpr std::chrono::seconds kIdleTime{2};
// A share interrupts one that has so many times its tokens, which also bounds the lanes.
constexpr int64_t kInterruptingRatio = 8;

int32_t TokensOf(const std::shared_ptr<CpuShare>& share) { return share->request.tokens; }

}  // namespace

absl::StatusOr<std::unique_ptr<CpuWorker>> CpuWorker::Start(Device& cpu,
                                                            std::chrono::nanoseconds spin) {
  std::unique_ptr<CpuWorker> worker(new CpuWorker(cpu));
  const auto serve = [own = worker.get(), spin](const std::stop_token& stop) {
    own->Serve(stop, spin);
  };
  EXPERTD_ASSIGN_OR_RETURN(worker->thread_, StartThread("the expert cache's CPU share", serve));
  return worker;
}

void CpuWorker::Add(std::shared_ptr<CpuShare> share) {
  {
    const std::lock_guard lock(mutex_);
    fewest_tokens_ = std::min<int64_t>(fewest_tokens_, TokensOf(share));
    waiting_.push_back(std::move(share));
  }
  added_.notify_one();
}

void CpuWorker::Serve(const std::stop_token& stop, std::chrono::nanoseconds spin) {
  pthread_setname_np(pthread_self(), "cache-cpu");
  stop_ = stop;
  for (Spinner spinner(spin); !stop.stop_requested();) {
    if (fewest_tokens_ != kNoneWaiting) {
      RunNext();
      spinner.Reset();
    } else if (!spinner.Spin()) {
      std::unique_lock lock(mutex_);
      if (added_.wait_for(lock, stop, kIdleTime, [this] { return !waiting_.empty(); })) continue;
      for (Lane& lane : lanes_) {
        if (lane.scratch.bytes() > kKeptScratchBytes) lane.scratch = {};
      }
    }
  }
}

double CpuWorker::RunNext() {
  std::unique_lock lock(mutex_);
  const auto shortest = [this] { return std::ranges::min_element(waiting_, {}, TokensOf); };
  const auto next = busy_lanes_ == 0 ? waiting_.begin() : shortest();
  const std::shared_ptr<CpuShare> share = std::move(*next);
  waiting_.erase(next);
  fewest_tokens_ = waiting_.empty() ? kNoneWaiting : TokensOf(*shortest());
  lock.unlock();

  const Clock::time_point began = Clock::now();
  double interrupted_seconds = 0;
  if (busy_lanes_ == lanes_.size()) share->status = AddLane();
  if (share->status.ok()) {
    Lane& lane = lanes_[busy_lanes_++];
    lane.share = share.get();
    share->status = Launch(lane);
    interrupted_seconds = std::exchange(lane.interrupted_seconds, 0);
    --busy_lanes_;
  }
  if (share->status.ok() && share->ends_call != 0)
    StoreMark(share->mailbox->head().summed, share->ends_call, 2);
  const double seconds = Seconds(Clock::now() - began).count();
  share->seconds = seconds - interrupted_seconds;
  share->done = true;
  return seconds;
}

bool CpuWorker::MustStop(const Lane& lane) const {
  return stop_.stop_requested() || lane.share->mailbox->closed();
}

bool CpuWorker::MustYield(const Lane& lane) const {
  return fewest_tokens_ * kInterruptingRatio <= lane.share->request.tokens;
}

// With a pacer, a launch also runs on the calling thread, which spares a hand-over.
absl::Status CpuWorker::AddLane() {
  EXPERTD_ASSIGN_OR_RETURN(Stream stream, cpu_.CreateStream());
  Lane& added = lanes_.emplace_back(Lane{*this, std::move(stream)});
  const auto due = [](void* context) -> int {
    const Lane& lane = *static_cast<Lane*>(context);
    return lane.worker.MustYield(lane) || lane.worker.MustStop(lane);
  };
  // One share a pause, so that the interrupted one goes on however many come.
  const auto pause = [](void* context) -> int {
    Lane& lane = *static_cast<Lane*>(context);
    if (lane.worker.MustYield(lane)) lane.interrupted_seconds += lane.worker.RunNext();
    return lane.worker.MustStop(lane);
  };
  added.stream.Pace({.context = &added, .due = due, .pause = pause});
  return absl::OkStatus();
}

absl::Status CpuWorker::Launch(Lane& lane) {
  const CpuShare& share = *lane.share;
  const ExpertdExpertsSpec& spec = share.experts->spec();
  const ExpertdMailbox& mailbox = share.mailbox->parts();
  const int64_t picks[] = {share.request.tokens, share.request.k};
  const int64_t rows[] = {share.request.tokens, spec.hidden};
  const ExpertdTensor sums = ops::DenseView(mailbox.sums, EXPERTD_F32, rows);
  ExpertdStatusRecord record;  // The ids have been checked.
  ops::ResetStatus(record);
  const ops::FusedMoeCall call(
      {share.experts->handle(), spec},
      {.global_experts = spec.experts, .weight_on_input = share.request.weight_on_input != 0},
      {.x = ops::DenseView(mailbox.x, spec.dtype, rows),
       .topk_weights = ops::DenseView(mailbox.weights, EXPERTD_F32, picks),
       .topk_ids = ops::DenseView(share.ids.data(), EXPERTD_I32, picks),
       .addend = share.adds ? sums : ExpertdTensor{},
       .out = sums,
       .status = &record});
  EXPERTD_ASSIGN_OR_RETURN(const KernelChoice choice,
                           cpu_.ChooseKernel(EXPERTD_OP_FUSED_MOE, &call.args, share.rounding));
  if (choice.scratch_bytes > lane.scratch.bytes()) {
    lane.scratch = {};
    EXPERTD_ASSIGN_OR_RETURN(lane.scratch, cpu_.Allocate(choice.scratch_bytes));
  }
  return lane.stream.Launch(*choice.kernel, &call.args, lane.scratch.data());
}

}  // namespace expertd::service
