#include "service/cache/served_call.h"

#include <algorithm>
#include <atomic>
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
  // `their_sums` is device memory like the slab's `sums`, and lies after it.
  ServedCall(ExpertCache& cache, ExpertCache::OwnMailbox& own, const KernelLaunch& launch,
             const ops::FusedMoeCall& whole, float* their_sums)
      : cache_(cache),
        own_(own),
        mailbox_(own.mailbox->parts()),
        launch_(launch),
        stream_(launch.stream),
        whole_(whole),
        their_sums_(their_sums) {
    ops::ResetStatus(bad_picks_);
    own.mailbox->blocks_queue = !launch.pause;
  }

  absl::Status Run(const ExpertdCachedCall& slab) {
    EXPERTD_RETURN_IF_ERROR(Ask(slab));
    const int32_t last = slab.request.rounds - 1;
    bool first = true;
    for (int32_t round = 0; round <= last; ++round) {
      EXPERTD_RETURN_IF_ERROR(Await(mailbox_.head->granted, round + 1).status());
      const std::span<const int32_t> slots(mailbox_.slots + round * slab.experts, slab.experts);
      // Round 0 starts the sums and the last one ends them, with or without experts.
      if (round == 0 || round == last || std::ranges::max(slots) >= 0) {
        ops::FusedMoeCall experts = layer::RoundOf(whole_, slab, std::exchange(first, false));
        if (round == last) {
          EXPERTD_RETURN_IF_ERROR(AddCpuSums(experts.segment.addend));
          experts.segment.out = slab.segment.out;
        }
        EXPERTD_RETURN_IF_ERROR(stream_.Copy(slab.slots, slots.data(), slots.size_bytes()));
        EXPERTD_RETURN_IF_ERROR(stream_.Launch(launch_.kernel, &experts.args, launch_.scratch));
        EXPERTD_RETURN_IF_ERROR(stream_.Synchronize());
      }
      StoreMark(mailbox_.head->passed, own_.calls, round + 1);
    }
    cache_.Wake();
    return absl::OkStatus();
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

 private:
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
    StoreMark(mailbox_.head->asked, ++own_.calls, 0);
    cache_.Wake();
    return stream_.Copy(slab.ids, mailbox_.ids,
                        sizeof(int32_t) * slab.request.tokens * slab.request.k);
  }

  // Returns the word, once it has counted so far. The daemon's watchdog bounds the wait. A long
  // call pauses meanwhile, but not if the cache has stalled, as a pause counts as progress.
  absl::StatusOr<uint64_t> Await(uint64_t& word, uint64_t count) const {
    for (Spinner spinner(ExpertCache::kSpin); !own_.mailbox->closed();) {
      if (const uint64_t now = LoadMark(word); now >= Mark(own_.calls, count)) return now;
      if (spinner.Spin()) continue;
      if (launch_.pause && !cache_.stalled()) EXPERTD_RETURN_IF_ERROR(launch_.pause());
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
    return absl::UnavailableError("the expert cache has failed; the daemon's log has the cause");
  }

  absl::Status AddCpuSums(const ExpertdTensor& sums) {
    EXPERTD_ASSIGN_OR_RETURN(const uint64_t summed, Await(mailbox_.head->summed, 1));
    if (summed != Mark(own_.calls, 2)) return absl::OkStatus();
    EXPERTD_RETURN_IF_ERROR(
        stream_.Copy(their_sums_, mailbox_.sums, sizeof(float) * ops::ElementCount(sums)));
    ExpertdMoeSumArgs add = {
        .x = ops::DenseView(sums.data, EXPERTD_F32, {sums.shape[0], 2, sums.shape[1]}),
        .out = sums,
        .status = whole_.segment.status,
        .scale = 1};
    add.x.strides[0] = sums.shape[1];
    add.x.strides[1] = their_sums_ - static_cast<float*>(sums.data);
    EXPERTD_ASSIGN_OR_RETURN(const KernelChoice choice,
                             cache_.gpu().ChooseKernel(EXPERTD_OP_MOE_SUM, &add));
    return stream_.Launch(*choice.kernel, &add, launch_.scratch);
  }

  ExpertCache& cache_;
  ExpertCache::OwnMailbox& own_;
  const ExpertdMailbox& mailbox_;
  const KernelLaunch& launch_;
  Stream& stream_;
  const ops::FusedMoeCall& whole_;
  float* const their_sums_;
  ExpertdStatusRecord bad_picks_;
};

}  // namespace

void CachedStages::Append(const ops::Step& step, BumpAllocator& temporaries, Stages& stages) const {
  kResident.Append(step, temporaries, stages);
  if (!step.cached() || step.empty()) return;
  ExpertdCachedCall slab = layer::TakeCachedScratch(options_.shape, *step.experts(), temporaries);
  slab.request = {.layer = static_cast<int32_t>(options_.layer), .cpu_only = options_.cpu_only};
  float* const their_sums = temporaries.Take<float>(std::min(step.tokens(), options_.shape.tokens) *
                                                    options_.shape.hidden);
  stages.back().reported_as = "cached.fused_moe";
  stages.back().launch = [this, slab, their_sums](
                             const KernelLaunch& launch,
                             const ops::Step& own_step) mutable -> absl::Status {
    const ops::FusedMoeCall& whole = *own_step.experts();
    ExpertCache& cache = *options_.cache;
    EXPERTD_ASSIGN_OR_RETURN(std::unique_ptr<ExpertCache::OwnMailbox> own, cache.BorrowMailbox());
    ServedCall served(cache, *own, launch, whole, their_sums);
    for (int64_t first = 0; first < whole.segment.x.shape[0];) {
      first = layer::DescribeSlab(options_.shape, whole, first, slab);
      if (absl::Status status = served.Run(slab); !status.ok()) {
        // The mailbox is then closed, which ends the call's grants.
        launch.stream.Synchronize().IgnoreError();
        return status;
      }
    }
    served.ReportBadPicks();
    cache.ReturnMailbox(std::move(own));
    return absl::OkStatus();
  };
}

}  // namespace expertd::service
