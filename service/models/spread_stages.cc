#include "service/models/spread_stages.h"

#include <algorithm>
#include <array>

#include "kernels/ops/tensor.h"
#include "service/base/status.h"
#include "service/device/staging.h"

namespace expertd::service {
namespace {

// A peer's part of a call, with its tensors in the peer's memory.
struct PeerCall {
  ops::FusedMoeCall experts;
  const ExpertdKernel* kernel = nullptr;
  void* scratch = nullptr;
  CachedStages::Call cached = {};
};

auto InputsOf(auto& segment) {
  return std::array{&segment.x, &segment.topk_weights, &segment.topk_ids};
}

absl::StatusOr<PeerCall> LayOutPeerCall(const SpreadStages::Share& share,
                                        const ops::FusedMoeCall& lead, BumpAllocator& memory) {
  ExpertdMoeSegment segment = lead.segment;
  for (ExpertdTensor* const input : InputsOf(segment)) {
    const StagedLayout layout = LayOutCopy(*input);
    *input = layout.view;
    input->data = memory.Take<char>(layout.bytes);
  }
  segment.addend = {};
  segment.out.data = memory.Take<float>(ops::ElementCount(segment.out));
  const ExpertdFusedMoeArgs options = {.first_expert = share.first_expert,
                                       .global_experts = lead.args.global_experts,
                                       .weight_on_input = lead.args.weight_on_input};
  PeerCall call = {ops::FusedMoeCall(share.experts, options, segment)};
  if (share.cached != nullptr) call.cached = share.cached->TakeScratch(call.experts, memory);
  EXPERTD_ASSIGN_OR_RETURN(const KernelChoice choice,
                           share.gpu->ChooseKernel(ops::Step(call.experts)));
  call.kernel = choice.kernel;
  call.scratch = memory.Take<char>(choice.scratch_bytes);
  return call;
}

// Of a matrix to its LayOutCopy.
ExpertdCopy CopyOf(const ExpertdTensor& to, const ExpertdTensor& from) {
  if (to.strides[0] == from.strides[0]) {
    const uint64_t bytes = LayOutCopy(from).bytes;
    return {to.data, from.data, bytes, /*rows=*/1, bytes, bytes};
  }
  const uint64_t element = ElementBytes(from.dtype), row = from.shape[1] * element;
  return {to.data, from.data,
          row,     static_cast<uint64_t>(from.shape[0]),
          row,     from.strides[0] * element};
}

// Where one share's sum lies among all of them: a dense [T, H].
ExpertdTensor SumOf(const ExpertdTensor& sums, size_t share) {
  return ops::DenseView(static_cast<float*>(sums.data) + share * sums.strides[1], EXPERTD_F32,
                        {sums.shape[0], sums.shape[2]});
}

}  // namespace

uint64_t SpreadStages::LeadBytes(int64_t shares, int64_t tokens, int64_t hidden) {
  constexpr int64_t kSumScratchBytes = 16, kPaddingBytes = 512;  // The first is for each row.
  return shares * tokens * (sizeof(float) * hidden + kSumScratchBytes) + kPaddingBytes;
}

void SpreadStages::Append(const ops::Step& step, BumpAllocator& temporaries, Stages& stages) const {
  const Share& lead = shares_.front();
  if (step.experts() == nullptr || step.experts()->args.experts != lead.experts.handle ||
      step.empty()) {
    return kResident.Append(step, temporaries, stages);
  }
  ops::FusedMoeCall own = *step.experts();
  const int64_t tokens = step.tokens(), hidden = own.spec.hidden, count = std::ssize(shares_);
  ExpertdTensor sums = ops::DenseView(temporaries.Take<float>(count * tokens * hidden), EXPERTD_F32,
                                      {tokens, count, hidden});
  sums.strides[0] = hidden;
  sums.strides[1] = tokens * hidden;
  const ExpertdTensor out = std::exchange(own.segment.out, SumOf(sums, 0));

  Stage spread = {.work = ops::Step(own), .reported_as = "spread.fused_moe"};
  for (const Share& share : absl::MakeSpan(shares_).subspan(1)) {
    BumpAllocator counter(nullptr);
    LayOutPeerCall(share, own, counter).IgnoreError();  // The launch meets the same error.
    spread.peers.push_back({share.gpu, counter.bytes()});
  }
  const auto cached =
      lead.cached == nullptr ? CachedStages::Call{} : lead.cached->TakeScratch(own, temporaries);
  spread.launch = [this, cached, sums](const KernelLaunch& launch, const ops::Step& own_step) {
    return Launch(launch, *own_step.experts(), cached, sums);
  };
  stages.push_back(std::move(spread));
  const ExpertdMoeSumArgs sum = {.x = sums, .out = out, .scale = 1};
  kResident.Append(ops::Step(sum), temporaries, stages);
}

absl::Status SpreadStages::Launch(const KernelLaunch& launch, const ops::FusedMoeCall& own,
                                  const CachedStages::Call& own_cached,
                                  const ExpertdTensor& sums) const {
  std::vector<PeerCall> calls;
  std::vector<ExpertdCopy> inputs;
  for (const KernelLaunch::Peer& peer : launch.peers) {
    BumpAllocator memory(peer.memory);
    EXPERTD_ASSIGN_OR_RETURN(PeerCall call, LayOutPeerCall(shares_[calls.size() + 1], own, memory));
    call.experts.segment.status = launch.unread_status;  // The lead reports the same bad ids.
    const auto to = InputsOf(call.experts.segment);
    const auto from = InputsOf(own.segment);
    for (size_t i = 0; i < to.size(); ++i) inputs.push_back(CopyOf(*to[i], *from[i]));
    calls.push_back(std::move(call));
  }
  EXPERTD_RETURN_IF_ERROR(launch.stream.Send(inputs, direct_));

  const auto send_back = [&](size_t peer) {
    const ExpertdCopy copy = CopyOf(SumOf(sums, peer + 1), calls[peer].experts.segment.out);
    return launch.peers[peer].stream->Send({copy}, direct_);
  };
  size_t following = 0;
  absl::Status status = [&]() -> absl::Status {
    // Resident shares only enqueue, so they start before any cache is waited for.
    std::vector<CachedLaunch> cached;
    for (size_t i = 0; i < calls.size(); ++i) {
      Stream& stream = *launch.peers[i].stream;
      const PeerCall& call = calls[i];
      EXPERTD_RETURN_IF_ERROR(stream.Follow(launch.stream));
      ++following;
      if (call.experts.cached()) {
        cached.push_back({call.cached, call.experts, stream, *call.kernel, call.scratch});
        continue;
      }
      EXPERTD_RETURN_IF_ERROR(stream.Launch(*call.kernel, &call.experts.args, call.scratch));
      EXPERTD_RETURN_IF_ERROR(send_back(i));
    }
    if (own.cached()) {
      cached.push_back({own_cached, own, launch.stream, launch.kernel, launch.scratch});
    } else {
      EXPERTD_RETURN_IF_ERROR(launch.stream.Launch(launch.kernel, &own.args, launch.scratch));
    }
    EXPERTD_RETURN_IF_ERROR(RunCached(cached, launch.pause));
    for (size_t i = 0; i < calls.size(); ++i) {
      if (calls[i].experts.cached()) EXPERTD_RETURN_IF_ERROR(send_back(i));
    }
    return absl::OkStatus();
  }();

  // Also after a failure, or a peer could write to the workspace once the call has ended.
  for (const KernelLaunch::Peer& peer : launch.peers.first(following)) {
    const absl::Status joined = launch.stream.Follow(*peer.stream);
    if (!joined.ok()) peer.stream->Synchronize().IgnoreError();
    status.Update(joined);
  }
  return status;
}

}  // namespace expertd::service
