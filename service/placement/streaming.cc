#include "service/placement/streaming.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "kernels/ops/tensor.h"
#include "service/base/status.h"

namespace expertd::service {
namespace {

// More would need smaller slots, but each sorts and sums all the tokens again.
constexpr int64_t kMostChunks = 8;

auto Fields(const ExpertdExpertsSpec& s) {
  const ExpertdActivation& a = s.activation;
  return std::tuple(s.experts, s.hidden, s.intermediate, s.dtype, s.gated, s.biased, s.format,
                    s.group_rows, s.group_columns, s.zero_points, a.kind, a.limit, a.alpha, a.beta,
                    a.lambda);
}

}  // namespace

absl::StatusOr<std::unique_ptr<StreamingSlots>> StreamingSlots::Create(Device& device) {
  EXPERTD_ASSIGN_OR_RETURN(Stream stream, device.CreateStream());
  return std::unique_ptr<StreamingSlots>(new StreamingSlots(device, std::move(stream)));
}

uint64_t StreamingSlots::device_bytes() const {
  uint64_t bytes = 0;
  for (const Slot& slot : slots_) bytes += device_.Footprint(slot.weights.bytes());
  return bytes;
}

absl::StatusOr<Experts*> StreamingSlots::SlotFor(const ExpertdExpertsSpec& spec, int turn) {
  for (Slot& slot : slots_) {
    if (slot.turn == turn && Fields(slot.weights.spec()) == Fields(spec)) return &slot.weights;
  }
  EXPERTD_ASSIGN_OR_RETURN(Experts weights, device_.CreateExperts(spec));
  return &slots_.emplace_back(Slot{std::move(weights), turn}).weights;
}

absl::Status StreamingSlots::Save(const Experts& slot, char* image) {
  EXPERTD_RETURN_IF_ERROR(stream_.Copy(image, slot.memory(), slot.bytes()));
  return stream_.Synchronize();
}

uint64_t StreamingPolicy::host_bytes() const {
  uint64_t bytes = 0;
  for (const auto& [resident, chunks] : chunks_) {
    for (const Chunk& chunk : chunks) bytes += chunk.slot->bytes();
  }
  return bytes;
}

absl::Status StreamingPolicy::Add(const Experts& resident) {
  const int64_t experts = resident.spec().experts, size = CeilDiv(experts, kMostChunks);
  for (int64_t first = 0; first < experts; first += size) {
    ExpertdExpertsSpec spec = resident.spec();
    spec.experts = std::min(size, experts - first);
    EXPERTD_ASSIGN_OR_RETURN(Experts* const slot, slots_.SlotFor(spec, first / size % 2));
    chunks_[resident.handle()].push_back({slot, first});
  }
  return absl::OkStatus();
}

// The module packs a chunk in its slot, from where it is saved.
absl::Status StreamingPolicy::Store(const Experts& resident, int64_t index,
                                    const ExpertdExpertSource& source) {
  std::vector<Chunk>& chunks = chunks_.at(resident.handle());
  Chunk& chunk = chunks[index / chunks[0].slot->spec().experts];
  Experts& slot = *chunk.slot;
  EXPERTD_RETURN_IF_ERROR(slot.Store(index - chunk.first, source));
  if (index - chunk.first + 1 < slot.spec().experts) return absl::OkStatus();
  const uint64_t pages = RoundUp(slot.bytes(), 64 << 10);
  EXPERTD_ASSIGN_OR_RETURN(chunk.image, AllocateHostPages("the streamed weights", pages));
  EXPERTD_ASSIGN_OR_RETURN(chunk.pinning, device().Pin(chunk.image.get(), pages));
  return slots_.Save(slot, chunk.image.get());
}

size_t StreamingPolicy::AppendFetch(const Chunk& chunk, Stages& stages) {
  Stage fetch = {Fetch{chunk.slot->memory(), chunk.image.get(), chunk.slot->bytes()}};
  for (size_t i = 0; i < stages.size(); ++i) {
    const ops::FusedMoeCall* const call = stages[i].experts();
    if (call != nullptr && call->args.experts == chunk.slot->handle()) fetch.after = i;
  }
  stages.push_back(fetch);
  return stages.size() - 1;
}

void StreamingPolicy::Append(const ops::Step& step, BumpAllocator& temporaries,
                             Stages& stages) const {
  const auto* const whole = std::get_if<ops::FusedMoeCall>(&step.arguments());
  if (whole == nullptr || step.empty()) return kResident.Append(step, temporaries, stages);
  const std::vector<Chunk>& chunks = chunks_.at(whole->args.experts);
  const int64_t shape[] = {whole->segment.out.shape[0], whole->segment.out.shape[1]};
  ExpertdTensor sums[2] = {};
  for (size_t i = 0; i < std::min<size_t>(2, chunks.size() - 1); ++i) {
    sums[i] = ops::DenseView(temporaries.Take<float>(shape[0] * shape[1]), EXPERTD_F32, shape);
  }

  ExpertdMoeSegment segment = whole->segment;
  ExpertdFusedMoeArgs options = whole->args;
  size_t next_fetch = AppendFetch(chunks[0], stages);
  for (size_t i = 0; i < chunks.size(); ++i) {
    const size_t fetch = next_fetch;
    const bool last = i + 1 == chunks.size();
    // Queued behind this chunk's fetch, so that the link is never idle.
    if (!last) next_fetch = AppendFetch(chunks[i + 1], stages);
    options.first_expert = whole->args.first_expert + chunks[i].first;
    segment.out = last ? whole->segment.out : sums[i % 2];
    // It keeps the whole's spec, by which a bad id is described.
    const ops::FusedMoeCall call({chunks[i].slot->handle(), whole->spec}, options, segment);
    stages.push_back({.work = ops::Step(call),
                      .after = fetch,
                      .counts_for = i == 0 ? whole->args.experts : nullptr,
                      .reported_as = i == 0 ? "streamed.fused_moe" : ""});
    segment.addend = segment.out;
  }
}

}  // namespace expertd::service
