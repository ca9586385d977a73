#include "service/models/model_layer.h"

#include <sched.h>

#include <algorithm>
#include <mutex>
#include <utility>
#include <vector>

#include "kernels/abi/base/image.h"
#include "kernels/layer/layer_memory.h"
#include "kernels/ops/tensor.h"
#include "service/base/status.h"
#include "service/base/threads.h"
#include "service/checkpoint/checkpoint.h"
#include "service/device/staging.h"

namespace expertd::service {
namespace {

constexpr int64_t kSlabBytes = int64_t{256} << 20;

absl::StatusOr<uint64_t> CallBytes(const ops::Layer& layer, const StagePolicy& policy,
                                   Device& device, int64_t tokens) {
  const auto args = ops::LargestCall(layer, tokens);
  BumpAllocator counter(nullptr);
  for (const ExpertdTensor& staged : ops::TensorsOf(args)) {
    if (Present(staged) && !device.is_host()) counter.Take<char>(LayOutCopy(staged).bytes);
  }
  Stages stages;
  for (const ops::Step& step : ops::LayerSteps(layer, args, counter))
    policy.Append(step, counter, stages);
  uint64_t scratch_bytes = 0;
  for (const Stage& stage : stages) {
    const ops::Step* const step = stage.step();
    if (step == nullptr) continue;
    EXPERTD_ASSIGN_OR_RETURN(const KernelChoice choice, device.ChooseKernel(*step));
    scratch_bytes = std::max(scratch_bytes, choice.scratch_bytes);
  }
  counter.Take<char>(scratch_bytes);
  return counter.bytes();
}

}  // namespace

std::vector<const ModelLayer*> ModelLayer::shares() const {
  std::vector<const ModelLayer*> all = {this};
  for (const ModelLayer& peer : peers) all.push_back(&peer);
  return all;
}

absl::Status UploadTensors(Device& device, ops::Layer on_host, ops::Layer placed) {
  EXPERTD_ASSIGN_OR_RETURN(Stream stream, device.CreateStream());
  const auto from = layer::TensorsOf(on_host), to = layer::TensorsOf(placed);
  absl::Status status;
  for (size_t i = 0; i < from.size(); ++i)
    status.Update(stream.Copy(to[i]->data, from[i]->data, layer::BytesOf(*from[i])));
  status.Update(stream.Synchronize());  // Also after a failure: earlier copies may be under way.
  return status;
}

ModelLayer AssembleLayer(ops::Layer view, Experts routed, std::optional<Experts> shared,
                         Buffer memory) {
  view.routed.handle = routed.handle();
  view.shared.handle = shared ? shared->handle() : nullptr;
  view.slab_tokens = kSlabBytes / (4 * view.hidden());
  return {.view = view,
          .routed = {std::move(routed), view.first_expert, view.experts(), view.routed.cached,
                     view.routed.rounding},
          .shared = std::move(shared),
          .memory = std::move(memory)};
}

absl::Status ForEachExpert(
    const Checkpoint& checkpoint, absl::Span<const StoredExpert> stored, int threads,
    const std::function<bool()>& cancelled,
    absl::FunctionRef<absl::Status(int64_t, const ExpertdExpertSource&)> use) {
  std::mutex mutex;  // Guards these two, and the calls of `cancelled`.
  absl::Status status;
  int64_t next = 0;
  const auto work = [&] {
    std::unique_lock lock(mutex);
    while (status.ok() && next < std::ssize(stored)) {
      if (cancelled && cancelled())
        return status.Update(absl::CancelledError("the load was stopped"));
      const int64_t e = next++;
      lock.unlock();
      Converter converter;
      const ExpertdExpertSource source = checkpoint.ReadExpert(stored[e], converter);
      const absl::Status used = converter.status().ok() ? use(e, source) : converter.status();
      // Each eviction stops every thread that is reading, so those wait until the end.
      if (threads == 1) checkpoint.Evict(stored[e]);
      lock.lock();
      status.Update(used);
    }
  };
  {
    std::vector<absl::StatusOr<std::jthread>> helpers;  // The work needs none of them to start.
    for (int i = 1; i < std::min<int64_t>(threads, std::ssize(stored)); ++i)
      helpers.push_back(StartThread("loading", work));
    work();
  }
  for (size_t e = 0; threads > 1 && e < stored.size(); ++e) checkpoint.Evict(stored[e]);
  return status;
}

int ThreadsForImages(uint64_t image_bytes) {
  constexpr int kMostThreads = 16;
  constexpr uint64_t kMostBytes = 1 << 30;  // Of the images that they hold at once.
  cpu_set_t allowed;
  const int cpus =
      sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : kMostThreads;
  return std::clamp<uint64_t>(kMostBytes / image_bytes, 1, std::min(cpus, kMostThreads));
}

absl::StatusOr<ModelLayer> CreateHostLayer(const Checkpoint& checkpoint, const StoredLayer& stored,
                                           Device& host) {
  Converter converter;
  const ops::Layer read = checkpoint.ReadLayer(stored, converter);
  EXPERTD_RETURN_IF_ERROR(converter.status());
  ops::Layer view = read;
  BumpAllocator counter(nullptr);
  layer::PlaceTensors(view, counter);
  EXPERTD_ASSIGN_OR_RETURN(Buffer tensors, host.Allocate(counter.bytes()));
  BumpAllocator memory(tensors.data());
  layer::PlaceTensors(view, memory);
  EXPERTD_RETURN_IF_ERROR(UploadTensors(host, read, view));
  checkpoint.Evict(stored);
  EXPERTD_ASSIGN_OR_RETURN(Experts routed, host.CreateExperts(view.routed.spec));
  std::optional<Experts> shared;
  if (!stored.shared.empty()) {
    EXPERTD_ASSIGN_OR_RETURN(shared, host.CreateExperts(view.shared.spec));
  }
  return AssembleLayer(view, std::move(routed), std::move(shared), std::move(tensors));
}

absl::Status FillLayer(const Checkpoint& checkpoint, int64_t number, bool adopted,
                       const std::function<bool()>& cancelled, ModelLayer& layer) {
  const StoredLayer& stored = checkpoint.layers().at(number);
  const auto store = [&](absl::Span<const StoredExpert> from, Experts& to) {
    // The CPU's own layout is packed by the module's threads.
    const int threads = layer.device().is_host() ? 1 : ThreadsForImages(ImageBytes(to.spec()));
    return ForEachExpert(
        checkpoint, from, threads, cancelled,
        [&](int64_t index, const auto& source) { return to.Store(index, source); });
  };
  const absl::Span<const StoredExpert> routed = Checkpoint::Routed(stored, layer.range());
  if (layer.cached != nullptr) {
    ExpertCache& cache = layer.cached->cache;
    EXPERTD_RETURN_IF_ERROR(store(routed, cache.HostExperts(number)));
    EXPERTD_RETURN_IF_ERROR(cache.Pin(number));
  } else if (!adopted) {
    EXPERTD_RETURN_IF_ERROR(store(routed, layer.routed.weights));
  }
  return layer.shared && !adopted ? store(stored.shared, *layer.shared) : absl::OkStatus();
}

absl::StatusOr<uint64_t> WorkspaceBytes(const ops::Layer& layer, const StagePolicy& policy,
                                        Device& device, int64_t tokens) {
  // The kernels for a few tokens can need more than those for many.
  constexpr int64_t kFewTokens = 32;
  uint64_t most = 0;
  for (int64_t count = tokens; count > 0; count = std::min(count - 1, kFewTokens)) {
    EXPERTD_ASSIGN_OR_RETURN(const uint64_t bytes, CallBytes(layer, policy, device, count));
    most = std::max(most, bytes);
  }
  return most;
}

}  // namespace expertd::service
