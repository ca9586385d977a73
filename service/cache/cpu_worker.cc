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

}  // namespace

absl::StatusOr<std::unique_ptr<CpuWorker>> CpuWorker::Start(Device& cpu,
                                                            std::chrono::nanoseconds spin) {
  EXPERTD_ASSIGN_OR_RETURN(Stream stream, cpu.CreateStream());
  // With a pacer, a launch runs on the calling thread, which spares a hand-over.
  stream.Pace({.due = [](void*) { return 0; }, .pause = [](void*) { return 0; }});
  std::unique_ptr<CpuWorker> worker(new CpuWorker(cpu, std::move(stream)));
  const auto serve = [own = worker.get(), spin](const std::stop_token& stop) {
    own->Serve(stop, spin);
  };
  EXPERTD_ASSIGN_OR_RETURN(worker->thread_, StartThread("the expert cache's CPU share", serve));
  return worker;
}

void CpuWorker::Add(std::shared_ptr<CpuShare> share) {
  {
    const std::lock_guard lock(mutex_);
    const auto tokens = [](const auto& each) { return each->request.tokens; };
    const auto place = std::ranges::upper_bound(waiting_, tokens(share), {}, tokens);
    waiting_.insert(place, std::move(share));
  }
  any_waiting_ = true;
  added_.notify_one();
}

void CpuWorker::Serve(const std::stop_token& stop, std::chrono::nanoseconds spin) {
  pthread_setname_np(pthread_self(), "cache-cpu");
  for (Spinner spinner(spin); !stop.stop_requested();) {
    if (!any_waiting_ && spinner.Spin()) continue;
    std::unique_lock lock(mutex_);
    any_waiting_ = waiting_.size() > 1;
    if (!added_.wait_for(lock, stop, kIdleTime, [this] { return !waiting_.empty(); })) {
      if (scratch_.bytes() > kKeptScratchBytes) scratch_ = {};
      continue;
    }
    const std::shared_ptr<CpuShare> share = std::move(waiting_.front());
    waiting_.pop_front();
    any_waiting_ = !waiting_.empty();
    lock.unlock();
    const Clock::time_point began = Clock::now();
    share->status = Run(*share);
    if (share->status.ok() && share->ends_call != 0)
      StoreMark(share->mailbox->head().summed, share->ends_call, 2);
    share->seconds = Seconds(Clock::now() - began).count();
    share->done = true;
    spinner.Reset();
  }
}

absl::Status CpuWorker::Run(const CpuShare& share) {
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
                           cpu_.ChooseKernel(EXPERTD_OP_FUSED_MOE, &call.args));
  if (choice.scratch_bytes > scratch_.bytes()) {
    scratch_ = {};
    EXPERTD_ASSIGN_OR_RETURN(scratch_, cpu_.Allocate(choice.scratch_bytes));
  }
  return stream_.Launch(*choice.kernel, &call.args, scratch_.data());
}

}  // namespace expertd::service
