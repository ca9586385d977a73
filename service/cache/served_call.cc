#include "service/cache/served_call.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "common/spinner.h"
#include "kernels/ops/status_record.h"
#include "kernels/ops/tensor.h"
#include "service/base/status.h"
#include "service/device/staging.h"

namespace expertd::service {
namespace {

class ServedCall {
 public:
  ServedCall(const CachedLaunch& launch, std::unique_ptr<ExpertCache::OwnMailbox> own)
      : launch_(launch),
        cache_(*launch.call.cache),
        own_(std::move(own)),
        mailbox_(own_->mailbox->parts()),
        stream_(launch.stream),
        whole_(launch.whole),
        slab_(launch.call.slab) {
    ops::ResetStatus(bad_picks_);
  }

  bool done() const { return own_ == nullptr; }
  bool stalled() const { return cache_.stalled(); }

  // Takes the call a step further, and says whether it could. It waits for the GPU, but never for
  // the cache.
  absl::StatusOr<bool> Advance() {
    if (done()) return false;
    if (own_->mailbox->closed())
      return absl::UnavailableError("the expert cache has failed; the daemon's log has the cause");
    if (launched_) {
      EXPERTD_RETURN_IF_ERROR(stream_.Synchronize());
      launched_ = false;
      PassRound();
    } else if (round_ < slab_.request.rounds) {
      return TryRound();
    } else if (next_token_ < whole_.segment.x.shape[0]) {
      next_token_ = layer::DescribeSlab(cache_.options().shape, whole_, next_token_, slab_);
      round_ = 0;
      EXPERTD_RETURN_IF_ERROR(Ask(slab_));
    } else {
      ReportBadPicks();
      cache_.ReturnMailbox(std::move(own_));
    }
    return true;
  }

 private:
  absl::StatusOr<bool> TryRound() {
    const bool last = round_ == slab_.request.rounds - 1;
    const uint64_t summed = LoadMark(mailbox_.head->summed);
    if (LoadMark(mailbox_.head->granted) < Mark(own_->calls, round_ + 1) ||
        (last && summed < Mark(own_->calls, 1))) {
      return false;
    }
    const std::span<const int32_t> slots(mailbox_.slots + round_ * slab_.experts, slab_.experts);
    // Round 0 starts the sums and the last one ends them, with or without experts.
    if (round_ > 0 && !last && std::ranges::max(slots) < 0) {
      PassRound();
      return true;
    }
    ops::FusedMoeCall experts = layer::RoundOf(whole_, slab_, round_ == 0);
    if (last) {
      if (summed == Mark(own_->calls, 2))
        EXPERTD_RETURN_IF_ERROR(AddCpuSums(experts.segment.addend));
      experts.segment.out = slab_.segment.out;
    }
    EXPERTD_RETURN_IF_ERROR(stream_.Copy(slab_.slots, slots.data(), slots.size_bytes()));
    EXPERTD_RETURN_IF_ERROR(stream_.Launch(launch_.kernel, &experts.args, launch_.scratch));
    return launched_ = true;
  }

  void PassRound() {
    StoreMark(mailbox_.head->passed, own_->calls, ++round_);
    if (round_ == slab_.request.rounds) cache_.Wake();
  }

  // After the last slab, since on some modules each launch overwrites the call's record.
  void ReportBadPicks() const {
    const std::optional<BadIndex> bad = ops::ReadStatus(bad_picks_);
    if (!bad) return;
    ops::Report(whole_.segment.status, *bad);
    if (const uint64_t flag = whole_.segment.status->failure_flag; flag != UINT64_MAX) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): the record holds the address as a number.
      std::atomic_ref(*reinterpret_cast<uint32_t*>(flag)) = 1;
    }
  }

  // Enqueues a copy of the tensor, into `bytes`.
  absl::Status Download(ExpertdTensor& tensor, std::vector<char>& bytes) {
    if (!Present(tensor)) return absl::OkStatus();
    StagedLayout copy = LayOutCopy(tensor);
    bytes.resize(copy.bytes);
    copy.view.data = bytes.data();
    return CopyTensor(stream_, copy.view, std::exchange(tensor, copy.view));
  }

  absl::Status DownloadDense(void* to, const ExpertdTensor& from) {
    const uint64_t element = ElementBytes(from.dtype), row = from.shape[1] * element;
    const uint64_t rows = from.shape[0], pitch = from.strides[0] * element;
    if (pitch >= row) return stream_.Copy({to, from.data, row, rows, row, pitch});
    for (uint64_t i = 0; i < rows; ++i) {  // They overlap, as in a broadcast.
      EXPERTD_RETURN_IF_ERROR(stream_.Copy(static_cast<char*>(to) + i * row,
                                           static_cast<const char*>(from.data) + i * pitch, row));
    }
    return absl::OkStatus();
  }

  absl::Status Ask(ExpertdCachedCall slab) {
    ExpertdMoeSegment& segment = slab.segment;
    std::vector<char> ids, map;
    absl::Status status = DownloadDense(mailbox_.x, segment.x);
    status.Update(DownloadDense(mailbox_.weights, segment.topk_weights));
    status.Update(Download(segment.topk_ids, ids));
    status.Update(Download(segment.expert_map, map));
    status.Update(stream_.Synchronize());  // Also after a failure: copies may be under way.
    EXPERTD_RETURN_IF_ERROR(status);
    segment.status = &bad_picks_;
    layer::CheckPicks(slab, mailbox_.ids);
    mailbox_.head->request = slab.request;
    StoreMark(mailbox_.head->asked, ++own_->calls, 0);
    cache_.Wake();
    return stream_.Copy(slab.ids, mailbox_.ids,
                        sizeof(int32_t) * slab.request.tokens * slab.request.k);
  }

  absl::Status AddCpuSums(const ExpertdTensor& sums) {
    float* const cpu_sums = launch_.call.cpu_sums;
    EXPERTD_RETURN_IF_ERROR(
        stream_.Copy(cpu_sums, mailbox_.sums, sizeof(float) * ops::ElementCount(sums)));
    ExpertdMoeSumArgs add = {
        .x = ops::DenseView(sums.data, EXPERTD_F32, {sums.shape[0], 2, sums.shape[1]}),
        .out = sums,
        .status = whole_.segment.status,
        .scale = 1};
    add.x.strides[0] = sums.shape[1];
    add.x.strides[1] = cpu_sums - static_cast<float*>(sums.data);
    EXPERTD_ASSIGN_OR_RETURN(const KernelChoice choice,
                             cache_.gpu().ChooseKernel(EXPERTD_OP_MOE_SUM, &add));
    return stream_.Launch(*choice.kernel, &add, launch_.scratch);
  }

  const CachedLaunch& launch_;
  ExpertCache& cache_;
  std::unique_ptr<ExpertCache::OwnMailbox> own_;  // Unless it is returned, it is closed.
  const ExpertdMailbox& mailbox_;
  Stream& stream_;
  const ops::FusedMoeCall& whole_;
  ExpertdCachedCall slab_;
  int64_t next_token_ = 0;
  int32_t round_ = 0;
  bool launched_ = false;  // That round's kernel.
  ExpertdStatusRecord bad_picks_;
};

// The daemon's watchdog bounds the wait. A long call pauses meanwhile, but not if a cache has
// stalled, as a pause counts as progress.
absl::Status RunAll(std::deque<ServedCall>& calls, const std::function<absl::Status()>& pause) {
  for (Spinner spinner(ExpertCache::kSpin); !std::ranges::all_of(calls, &ServedCall::done);) {
    bool any = false;
    for (ServedCall& call : calls) {
      EXPERTD_ASSIGN_OR_RETURN(const bool advanced, call.Advance());
      any |= advanced;
    }
    if (any) {
      spinner.Reset();
    } else if (!spinner.Spin()) {
      const auto stalled = [](const ServedCall& call) { return !call.done() && call.stalled(); };
      if (pause && std::ranges::none_of(calls, stalled)) EXPERTD_RETURN_IF_ERROR(pause());
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status RunCached(absl::Span<const CachedLaunch> launches,
                       const std::function<absl::Status()>& pause) {
  if (launches.empty()) return absl::OkStatus();
  std::deque<ServedCall> calls;
  for (const CachedLaunch& launch : launches) {
    EXPERTD_ASSIGN_OR_RETURN(auto own, launch.call.cache->BorrowMailbox());
    own->mailbox->blocks_queue = !pause;
    calls.emplace_back(launch, std::move(own));
  }
  absl::Status status = RunAll(calls, pause);
  if (status.ok()) return status;
  // The mailboxes are then closed, which ends the calls' grants.
  for (const CachedLaunch& launch : launches) launch.stream.Synchronize().IgnoreError();
  return status;
}

CachedStages::Call CachedStages::TakeScratch(const ops::FusedMoeCall& whole,
                                             BumpAllocator& memory) const {
  ExpertdCachedCall slab = layer::TakeCachedScratch(options_.shape, whole, memory);
  slab.request = {.layer = static_cast<int32_t>(options_.layer), .cpu_only = options_.cpu_only};
  const int64_t tokens = std::min(whole.segment.x.shape[0], options_.shape.tokens);
  return {options_.cache, slab, memory.Take<float>(tokens * options_.shape.hidden)};
}

void CachedStages::Append(const ops::Step& step, BumpAllocator& temporaries, Stages& stages) const {
  kResident.Append(step, temporaries, stages);
  if (!step.cached() || step.empty()) return;
  stages.back().reported_as = "cached.fused_moe";
  stages.back().launch = [call = TakeScratch(*step.experts(), temporaries)](
                             const KernelLaunch& launch, const ops::Step& own_step) {
    return RunCached({{call, *own_step.experts(), launch.stream, launch.kernel, launch.scratch}},
                     launch.pause);
  };
}

}  // namespace expertd::service
