#include "client/cpp/mapped/mapped_call.h"

#include <algorithm>
#include <mutex>
#include <utility>
#include <vector>

#include "client/cpp/base/macros.h"
#include "kernels/layer/module.h"
#include "kernels/layer/program.h"
#include "kernels/ops/limits.h"
#include "kernels/ops/status_record.h"
#include "kernels/ops/tensor.h"

namespace expertd {
inline namespace api {
namespace {

// The first step on the layer's routed experts, which is the longest, or null.
const ops::Step* FindRouted(const MappedLayer& layer, absl::Span<const ops::Step> steps) {
  for (const ops::Step& step : steps) {
    if (step.experts() != nullptr && step.experts()->args.experts == layer.view().routed.handle)
      return &step;
  }
  return nullptr;
}

// All but what differs between steps. It is empty if none is on cached experts.
ExpertdCachedCall CachedCallOf(const MappedCall& call, absl::Span<const ops::Step> steps,
                               BumpAllocator& memory) {
  const ops::Step* const routed = FindRouted(call.layer, steps);
  if (call.cache == nullptr || routed == nullptr) return {};
  ExpertdCachedCall cached =
      layer::TakeCachedScratch(call.cache->source().shape, *routed->experts(), memory);
  cached.mailbox = call.cache->mailbox();
  cached.turn = call.cache->turn();
  cached.timeout_ns =
      absl::ToInt64Nanoseconds(std::clamp(call.timeout, absl::ZeroDuration(), absl::Hours(1)));
  cached.request = {.layer = static_cast<int32_t>(call.layer.source().number),
                    .cpu_only = call.options.device == "cpu"};
  return cached;
}

// Only a caller's ids can be bad, and only a cache can go away.
bool CanFail(const MappedCall& call, const MappedOp& op) {
  return op.has_callers_ids() || call.cache != nullptr;
}

ExpertdCallEnd EndOf(const MappedCall& call, const MappedOp& op, absl::Span<const ops::Step> steps,
                     const ExpertdStatusRecord* record) {
  const MappedLayer& layer = call.layer;
  ExpertdCallEnd end = {.counts = op.CountsIn(layer.totals()),
                        .tokens = op.tokens(),
                        .experts = layer.experts(),
                        .expert_tokens = layer.expert_tokens(),
                        .status = CanFail(call, op) ? record : nullptr,
                        .out = op.out(),
                        .failure = layer.gpu().failure_slot()};
  end.label = {{call.layer_index}};
  if (const ops::Step* const routed = FindRouted(layer, steps)) {
    const ExpertdMoeSegment& segment = routed->experts()->segment;
    // If the tokens run in several slabs, the first one's ids are the start of them all.
    end.ids = segment.topk_ids;
    end.ids.shape[0] = op.tokens();
    end.label = {{call.layer_index, end.ids.shape[1], segment.expert_map.shape[0]}};
  }
  return end;
}

// Its memory holds, in this order: the status record, copies of the inputs that the call
// overwrites, the temporaries, and the kernels' scratch.
absl::Status EnqueueIn(ExpertdStream* stream, void* base, const MappedCall& call,
                       const MappedOp& op, const layer::Program& program) {
  const MappedGpu& gpu = call.layer.gpu();
  const ExpertdSharing& sharing = gpu.sharing();
  BumpAllocator memory(base);
  auto* const record = memory.Take<ExpertdStatusRecord>(1);
  for (const Operands::Operand& operand : call.operands.all()) {
    if (!operand.overwritten) continue;
    char* const to = memory.Take<char>(operand.bytes);
    const ExpertdCopy copy = {to, std::exchange(operand.view->data, to), operand.bytes, /*rows=*/1};
    EXPERTD_CLIENT_TRY(CallModule(gpu.module().copy, stream, &copy));
  }
  std::vector<ops::Step> steps = op.Steps(call.layer.view(), memory);
  for (ops::Step& step : steps) step.set_status(record);
  if (CanFail(call, op)) EXPERTD_CLIENT_TRY(CallModule(sharing.begin_call, stream, record));
  const ExpertdCachedCall cached = CachedCallOf(call, steps, memory);
  void* const scratch = memory.Take<char>(program.scratch_bytes());
  const auto launch_cached = [&](const ExpertdKernel& kernel, const ops::Step& step) {
    auto routed = *step.experts();
    routed.args.experts = call.cache->experts();
    const std::lock_guard lock(call.cache->enqueueing());
    return layer::EnqueueRounds(sharing, stream, kernel, scratch, call.cache->source().shape,
                                routed, cached);
  };
  EXPERTD_CLIENT_TRY(program.Enqueue(stream, steps, scratch, launch_cached));
  const ExpertdCallEnd end = EndOf(call, op, steps, record);
  return CallModule(sharing.end_call, stream, &end);
}

}  // namespace

absl::Status LaunchMapped(const MappedCall& call, const MappedOp& op) {
  EXPERTD_CLIENT_TRY(op.Check(call.layer.view()));
  if (op.tokens() == 0) return absl::OkStatus();
  const MappedGpu& gpu = call.layer.gpu();
  BumpAllocator counter(nullptr);
  counter.Take<ExpertdStatusRecord>(1);
  for (const Operands::Operand& operand : call.operands.all()) {
    if (operand.overwritten) counter.Take<char>(operand.bytes);
  }
  const std::vector<ops::Step> steps = op.Steps(call.layer.view(), counter);
  const absl::StatusOr<layer::Program> program =
      layer::Program::Choose(gpu.module(), gpu.device(), steps);
  if (!program.ok()) return program.status();
  CachedCallOf(call, steps, counter);
  counter.Take<char>(program->scratch_bytes());

  return gpu.WithScratch(counter.bytes(), call.options, [&](ExpertdStream* stream, void* base) {
    return EnqueueIn(stream, base, call, op, *program);
  });
}

// A message needs only the shapes that the label has.
absl::Status DescribeFailure(const ExpertdFailureSlot& failure, const MappedLayers& layers) {
  const auto [index, k, mapped_experts] = failure.label.words;
  const std::optional<BadIndex> bad = ops::ReadStatus(failure.record);
  if (bad && bad->tensor == EXPERTD_INDEX_MAILBOX) return layer::ClosedMailboxError(bad->value);
  if (bad && bad->tensor == EXPERTD_INDEX_INPUT_IDS) {
    ExpertdRouteArgs route = layers[index]->view().routing;
    route.input_ids = ops::DenseView(nullptr, EXPERTD_I32, {ops::kMaxTokens});
    return ops::ToStatus(failure.record, ops::Step(route));
  }
  ExpertdMoeSegment segment = {.topk_ids =
                                   ops::DenseView(nullptr, EXPERTD_I32, {ops::kMaxTokens, k})};
  if (mapped_experts > 0)
    segment.expert_map = ops::DenseView(nullptr, EXPERTD_I32, {mapped_experts});
  return ops::ToStatus(failure.record,
                       ops::RoutedStep(layers[index]->view(), segment, /*weight_on_input=*/false));
}

}  // namespace api
}  // namespace expertd
