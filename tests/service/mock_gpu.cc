// A module with two devices that act as GPUs do, so that staging, device regions and faults can be
// tested anywhere. The CPU module beside it does the work. A kernel's tensors must lie in its own
// device's memory, and so must one side of a copy; new memory is not zero.
//
// Files in the folder that it was loaded from are switches: no_driver, hold_launch, hold_store,
// hold_wait, fail_describe, fail_launch and fail_wait. It appends [allocate], [release], [pin],
// [unpin], [launch], [launch experts], [store] and [destroy_experts] to the file `events` there.
// With hold_poll, only a wait without a timeout never succeeds, such as the expert cache's for a
// fetch. With the switch `router` it has a Router kernel, which appends [launch router]. With
// `other_abi` it claims to be of another build. With `by_tokens` FusedMoe has three kernels, as a
// real GPU has: `few` for one token, which is never merged, `coarse` from 20 tokens on, and
// `willing` for the rest, in another merge class. With `quantising` its first kernel has that name,
// and claims to quantise activations.
//
// With `gemv` it rounds experts' results as the CPU does for a few of a cache's misses.
//
// With the switch as_cuda it takes the CUDA module's name, and has signals and graphs. It then also
// appends [launch graph] and [destroy graph]. A signal with N completion flags appends [N flags],
// then [early] once it has given the early signal, and [done] once it has set the flags; hold_early
// and hold_done stop it there. refuse_graph fails a graph's launch before it begins, and fail_graph
// after. With time_sliced the device says that it is not under MPS.
//
// With `sharing`, frontends can map its weights: see mock_sharing.cc. With `small` a device has
// 6 MiB, with `medium` 10 and with `large` 2048. With `crowded` another process has taken 4 of
// them. With old_card0 or old_card1, that device does not open.
//
// One call can run on several devices, unless `no_peers` is on. With `eight` there are so many.
// With `no_access` their copies are not direct. It appends [send] or [send through host]. These
// switches concern device N alone: fail_launchN, fail_sendN, slowN, which delays its copies, and
// lostN, with which its sends do nothing and only its waits tell of that.

#include "tests/service/mock_gpu.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <map>
#include <mutex>
#include <span>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "kernels/abi/base/support.h"
#include "kernels/abi/module.h"
#include "kernels/abi/ops/fused_moe.h"
#include "kernels/abi/ops/router.h"
#include "kernels/abi/ops/sort.h"
#include "kernels/ops/step.h"

namespace expertd::test {
namespace {

constexpr uint64_t kMemoryBytes = 256 << 20;
constexpr uint64_t kGranule = 2 << 20;

std::filesystem::path Folder() {
  // A process loads the module once, so one that runs several tests names each test's folder.
  if (const char* const named = std::getenv("EXPERTD_MOCK_FOLDER")) return named;
  Dl_info self = {};
  dladdr(reinterpret_cast<void*>(&Folder), &self);
  return std::filesystem::path(self.dli_fname).parent_path();
}

bool On(const char* name) { return exists(Folder() / name); }

void Note(const std::string& event) {
  std::ofstream(Folder() / "events", std::ios::app) << "[" + event + "]";
}

struct Block {
  const ExpertdDevice* device;
  uint64_t bytes;
};

std::mutex mutex;  // Guards the maps.
std::map<const ExpertdDevice*, int> indices;
std::map<const char*, Block, std::greater<>> blocks;
std::map<const ExpertdStream*, const ExpertdDevice*> streams;

const ExpertdDevice* DeviceOf(const ExpertdStream* stream) {
  const std::lock_guard lock(mutex);
  return streams[stream];
}

bool OnFor(const ExpertdStream* stream, const std::string& name) {
  std::unique_lock lock(mutex);
  const int index = indices[streams[stream]];
  lock.unlock();
  return On((name + std::to_string(index)).c_str());
}

// Null for host memory.
const ExpertdDevice* Owner(const void* address) {
  const std::lock_guard lock(mutex);
  const auto* const byte = static_cast<const char*>(address);
  const auto block = blocks.lower_bound(byte);
  const bool inside = block != blocks.end() && byte < block->first + block->second.bytes;
  return inside ? block->second.device : nullptr;
}

ExpertdCode CountDevices(int32_t* count, ExpertdError* error) {
  *count = On("eight") ? 8 : 2;
  return On("no_driver") ? Fail(error, EXPERTD_UNAVAILABLE, "the driver is missing") : EXPERTD_OK;
}

ExpertdCode Describe(ExpertdDevice* device, ExpertdDeviceInfo* info, ExpertdError* error) {
  if (On("fail_describe")) return Fail(error, EXPERTD_INTERNAL, "the card has left the bus");
  uint64_t total = On("small") ? 6 << 20 : On("medium") ? 10 << 20 : kMemoryBytes;
  if (On("large")) total = uint64_t{2} << 30;
  *info = {"Mock GPU", "mock", {}, total, total - (On("crowded") ? 4 << 20 : 0)};
  info->compute_units = 1;
  info->can_export = 1;
  info->time_sliced = On("time_sliced");
  const std::lock_guard lock(mutex);
  for (const auto& [data, block] : blocks) {
    if (block.device == device) info->free_bytes -= block.bytes;
  }
  return EXPERTD_OK;
}

ExpertdCode Allocate(ExpertdDevice* device, uint64_t bytes, int32_t exported,
                     ExpertdAllocation* allocation, ExpertdError* error) {
  Note("allocate");
  if (exported) bytes = RoundUp(bytes, kGranule);
  const int fd = memfd_create("mock", 0);
  if (ftruncate(fd, bytes) != 0) return Fail(error, EXPERTD_RESOURCE_EXHAUSTED, "out of memory");
  void* const data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  std::memset(data, 0xab, bytes);
  if (!exported) close(fd);
  *allocation = {data, bytes, exported ? fd : -1};
  AddBlock(device, data, bytes);
  return EXPERTD_OK;
}

void Release(ExpertdDevice*, const ExpertdAllocation* allocation) {
  RemoveBlock(allocation->data);
  munmap(allocation->data, allocation->bytes);
  if (allocation->fd >= 0) close(allocation->fd);
  Note("release");
}

ExpertdCode Copy(ExpertdStream* stream, const ExpertdCopy* copy, ExpertdError* error) {
  if (capture != nullptr) {
    capture->nodes.emplace_back(
        [=, own = *copy](auto* to) { return Cpu().copy(stream, &own, to); });
    return EXPERTD_OK;
  }
  const ExpertdDevice* const device = DeviceOf(stream);
  const ExpertdDevice* const to = Owner(copy->to);
  const ExpertdDevice* const from = Owner(copy->from);
  if ((to ? to : from) != device || (from ? from : to) != device) {
    return Fail(error, EXPERTD_INTERNAL, "a copy is not between this device and the host");
  }
  if (copy->rows > 1 && std::min(copy->to_pitch, copy->from_pitch) < copy->row_bytes) {
    return Fail(error, EXPERTD_INTERNAL, "a copy's rows overlap");
  }
  if (OnFor(stream, "slow")) std::this_thread::sleep_for(std::chrono::milliseconds(100));
  if (!On("sharing")) return Cpu().copy(stream, copy, error);
  const std::lock_guard lock(counters_mutex);
  const ExpertdCode code = Cpu().copy(stream, copy, error);
  return code != EXPERTD_OK ? code : Drain(stream, error);
}

ExpertdCode Send(ExpertdStream* stream, const ExpertdCopy* copies, int32_t count, int32_t direct,
                 ExpertdError* error) {
  if (capture != nullptr) {
    capture->nodes.emplace_back([=, own = std::vector(copies, copies + count)](auto* to) {
      return Send(stream, own.data(), count, direct, to);
    });
    return EXPERTD_OK;
  }
  Note(direct != 0 ? "send" : "send through host");
  if (OnFor(stream, "fail_send")) return Fail(error, EXPERTD_INTERNAL, "the link is down");
  if (OnFor(stream, "lost")) return EXPERTD_OK;
  for (const ExpertdCopy& copy : std::span(copies, count)) {
    const ExpertdDevice *const to = Owner(copy.to), *const from = Owner(copy.from);
    if (from != DeviceOf(stream) || to == nullptr || to == from)
      return Fail(error, EXPERTD_INTERNAL, "a copy is not from this device to another");
    if (const ExpertdCode code = Cpu().copy(stream, &copy, error)) return code;
  }
  return EXPERTD_OK;
}

ExpertdCode Follow(ExpertdStream* /*stream*/, ExpertdStream* other, ExpertdError* error) {
  if (capture == nullptr) return Drain(other, error);
  capture->nodes.emplace_back([other](auto* to) { return Drain(other, to); });
  return EXPERTD_OK;
}

constexpr ExpertdPeers kPeers = {
    [](ExpertdDevice*, ExpertdDevice*, int32_t* direct, ExpertdError*) {
      *direct = !On("no_access");
      return EXPERTD_OK;
    },
    Send, Follow};

template <ExpertdOp kOp>
const ExpertdKernel& CpuKernel(const ExpertdDevice* device, const void* args) {
  ExpertdError reason;
  const ExpertdKernel* first = nullptr;
  for (const ExpertdKernel* const* next = Cpu().kernels(kOp); *next != nullptr; ++next) {
    if ((*next)->supports(device, args, &reason) != EXPERTD_OK) continue;
    const std::string_view name = (*next)->name;
    // These round in their own ways, and only resident experts would get them.
    if (name.starts_with("cpu.fused_moe.amx_")) continue;
    if (name == "cpu.fused_moe.gemv" && On("gemv")) return **next;
    if (first == nullptr) first = *next;
  }
  return *first;
}

ExpertdCode Signal(ExpertdStream* stream, const ExpertdSignal* signal, ExpertdError* error) {
  if (capture != nullptr) {
    capture->nodes.emplace_back([=, own = *signal](auto* to) { return Signal(stream, &own, to); });
    return EXPERTD_OK;
  }
  if (const ExpertdCode code = Drain(stream, error)) return code;
  if (signal->flag_count > 0) {
    Note(std::to_string(signal->flag_count) + " flags");
    for (int i = 0; signal->early_value != 0 && i < signal->flag_count; ++i)
      std::atomic_ref(*signal->flags[i]) = signal->early_value;
    NoteAndHold("early");
    // A device that has failed gets no further, and only a wait tells of it.
    if (On("fail_wait")) return EXPERTD_OK;
    for (int i = 0; i < signal->flag_count; ++i) std::atomic_ref(*signal->flags[i]) = signal->value;
    NoteAndHold("done");
    if (On("fail_wait")) return EXPERTD_OK;
  }
  // The client gets ahead of the status.
  std::this_thread::sleep_for(std::chrono::microseconds(200));
  std::atomic_ref(*signal->done) = signal->value;
  return EXPERTD_OK;
}

void ActAsCuda(ExpertdModule& module) {
  module.name = "cuda";
  module.signal = Signal;
  module.begin_graph = [](ExpertdStream*, ExpertdError*) {
    capture = new ExpertdGraph;
    return EXPERTD_OK;
  };
  module.end_graph = [](ExpertdStream*, ExpertdGraph** graph, ExpertdError*) {
    *graph = std::exchange(capture, nullptr);
    return EXPERTD_OK;
  };
  module.launch_graph = [](ExpertdStream*, ExpertdGraph* graph, ExpertdError* error) {
    Note("launch graph");
    if (On("refuse_graph")) return Fail(error, EXPERTD_RESOURCE_EXHAUSTED, "no room for a graph");
    for (const auto& node : graph->nodes) {
      if (const ExpertdCode code = node(error)) return code;
    }
    return On("fail_graph") ? Fail(error, EXPERTD_UNAVAILABLE, "the graph broke off") : EXPERTD_OK;
  };
  module.destroy_graph = [](ExpertdGraph* graph) {
    Note("destroy graph");
    delete graph;
  };
}

template <ExpertdOp kOp>
ExpertdCode Launch(ExpertdStream* stream, const void* args, void* scratch, ExpertdError* error);

// A FusedMoe in a graph has one segment.
template <ExpertdOp kOp>
void CaptureLaunch(ExpertdStream* stream, const void* args, void* scratch) {
  const auto copy = [args] {
    if constexpr (kOp == EXPERTD_OP_FUSED_MOE) {
      const auto& moe = *static_cast<const ExpertdFusedMoeArgs*>(args);
      return ops::FusedMoeCall({moe.experts}, moe, **moe.segments);
    } else {
      return *static_cast<const std::variant_alternative_t<kOp, ops::Step::Arguments>*>(args);
    }
  };
  capture->nodes.emplace_back([=, step = ops::Step(copy())](ExpertdError* error) {
    return Launch<kOp>(stream, step.args(), scratch, error);
  });
}

template <ExpertdOp kOp>
ExpertdCode Launch(ExpertdStream* stream, const void* args, void* scratch, ExpertdError* error) {
  if (capture != nullptr) {
    CaptureLaunch<kOp>(stream, args, scratch);
    return EXPERTD_OK;
  }
  if (kOp == EXPERTD_OP_FUSED_MOE) Note("launch experts");
  NoteAndHold("launch");
  if (On("fail_launch") || OnFor(stream, "fail_launch"))
    return Fail(error, EXPERTD_INTERNAL, "the launch failed");
  const ExpertdDevice* const device = DeviceOf(stream);
  if constexpr (kOp == EXPERTD_OP_MOE_SUM) {
    const auto& sum = *static_cast<const ExpertdMoeSumArgs*>(args);
    if (Owner(sum.x.data) != device || Owner(sum.out.data) != device) {
      return Fail(error, EXPERTD_INTERNAL, "a tensor is not in this device's memory");
    }
  }
  if constexpr (kOp == EXPERTD_OP_FUSED_MOE) {
    const ExpertdMoeSegment& first = **static_cast<const ExpertdFusedMoeArgs*>(args)->segments;
    for (const void* const data : {first.x.data, first.topk_ids.data, first.out.data, scratch}) {
      if (Owner(data) != nullptr && Owner(data) != device)
        return Fail(error, EXPERTD_INTERNAL, "a tensor is in another device's memory");
    }
  }
  return CpuKernel<kOp>(device, args).launch(stream, args, scratch, error);
}

constexpr ExpertdKernel kPicky = {"picky",
                                  [](const ExpertdDevice*, const void*, ExpertdError* reason) {
                                    return Fail(reason, EXPERTD_UNIMPLEMENTED, "it takes nothing");
                                  }};

template <ExpertdOp kOp>
constexpr ExpertdKernel kWilling = {
    "willing",
    [](const ExpertdDevice*, const void*, ExpertdError*) { return EXPERTD_OK; },
    [](const ExpertdDevice* device, const void* args) {
      return CpuKernel<kOp>(device, args).scratch_bytes(device, args);
    },
    Launch<kOp>,
    /*quantises_activations=*/0,
    /*merge_class=*/1};

template <int64_t kLeast, int64_t kMost>
constexpr ExpertdKernel ForTokens(const char* name, uint8_t merge_class) {
  ExpertdKernel kernel = kWilling<EXPERTD_OP_FUSED_MOE>;
  kernel.name = name;
  kernel.merge_class = merge_class;
  kernel.supports = [](const ExpertdDevice*, const void* args, ExpertdError* reason) {
    const auto& moe = *static_cast<const ExpertdFusedMoeArgs*>(args);
    int64_t tokens = 0;
    for (int64_t i = 0; i < moe.segment_count; ++i) tokens += moe.segments[i]->x.shape[0];
    if (tokens >= kLeast && tokens <= kMost) return EXPERTD_OK;
    return Fail(reason, EXPERTD_UNIMPLEMENTED, "it is for other sizes");
  };
  return kernel;
}

constexpr ExpertdKernel kFew = ForTokens<1, 1>("few", 0);
constexpr ExpertdKernel kCoarse = ForTokens<20, INT64_MAX>("coarse", 2);

constexpr ExpertdKernel kQuantising = [] {
  ExpertdKernel kernel = ForTokens<1, INT64_MAX>("quantising", 2);
  kernel.quantises_activations = EXPERTD_QUANTISES_TO_FP8;
  return kernel;
}();

uint64_t RouterScratch(const ExpertdDevice* device, const void* args) {
  const auto& router = *static_cast<const ExpertdRouterArgs*>(args);
  return std::max({kWilling<EXPERTD_OP_PROJECT>.scratch_bytes(device, router.project),
                   kWilling<EXPERTD_OP_ROUTE>.scratch_bytes(device, router.route),
                   router.next == nullptr ? 0 : RouterScratch(device, router.next)});
}

ExpertdCode LaunchRouter(ExpertdStream* stream, const void* args, void* scratch,
                         ExpertdError* error) {
  const auto note = [](ExpertdError*) { return Note("launch router"), EXPERTD_OK; };
  if (capture == nullptr) note(error);
  if (capture != nullptr) capture->nodes.emplace_back(note);
  for (auto* call = static_cast<const ExpertdRouterArgs*>(args); call; call = call->next) {
    if (auto code = Launch<EXPERTD_OP_PROJECT>(stream, call->project, scratch, error)) return code;
    if (auto code = Launch<EXPERTD_OP_ROUTE>(stream, call->route, scratch, error)) return code;
  }
  return EXPERTD_OK;
}

constexpr ExpertdKernel kRouter = {"router", kWilling<EXPERTD_OP_ROUTE>.supports, RouterScratch,
                                   LaunchRouter};

const ExpertdKernel* const* Kernels(ExpertdOp op) {
  static constexpr const ExpertdKernel* kRouters[] = {&kRouter, nullptr};
  if (op == EXPERTD_OP_ROUTER && On("router")) return kRouters;
  static constexpr const ExpertdKernel* kByTokens[] = {&kFew, &kCoarse,
                                                       &kWilling<EXPERTD_OP_FUSED_MOE>, nullptr};
  if (op == EXPERTD_OP_FUSED_MOE && On("by_tokens")) return kByTokens;
  static constexpr const ExpertdKernel* kByActivations[] = {
      &kQuantising, &kWilling<EXPERTD_OP_FUSED_MOE>, nullptr};
  if (op == EXPERTD_OP_FUSED_MOE && On("quantising")) return kByActivations;
  // MoeUnpermute is left without a kernel.
  static constexpr const ExpertdKernel* kLists[][3] = {
      {&kPicky, &kWilling<EXPERTD_OP_ROUTE>},
      {&kWilling<EXPERTD_OP_PROJECT>},
      {&kWilling<EXPERTD_OP_FUSED_MOE>},
      {&kWilling<EXPERTD_OP_MOE_ALIGN_BLOCK_SIZE>},
      {&kWilling<EXPERTD_OP_MOE_PERMUTE>},
      {&kPicky},
      {&kWilling<EXPERTD_OP_MOE_SUM>},
      {&kWilling<EXPERTD_OP_PER_TOKEN_GROUP_QUANT>},
      {&kWilling<EXPERTD_OP_INDEXER_K_QUANT_AND_CACHE>},
      {&kWilling<EXPERTD_OP_GATHER_INDEXER_K_QUANT_CACHE>},
      {&kWilling<EXPERTD_OP_FP8_MQA_LOGITS>},
      {&kWilling<EXPERTD_OP_FP8_PAGED_MQA_LOGITS>},
      {&kWilling<EXPERTD_OP_TOP_K_PER_ROW>},
      {&kWilling<EXPERTD_OP_INDEXER_SELECT>},
      {}};
  return kLists[op];
}

ExpertdModule MakeModule() {
  ExpertdModule module = Cpu();
  module.name = "mock";
  module.count_devices = CountDevices;
  module.open_device = [](int32_t index, const ExpertdDeviceOptions* options,
                          ExpertdDevice** device, ExpertdError* error) {
    if (On(("old_card" + std::to_string(index)).c_str()))
      return Fail(error, EXPERTD_UNAVAILABLE, "the card is too old");
    const ExpertdDeviceOptions uncapped = {.threads = options->threads};
    const ExpertdCode code = Cpu().open_device(0, &uncapped, device, error);
    const std::lock_guard lock(mutex);
    indices[*device] = index;
    return code;
  };
  module.describe_device = Describe;
  module.allocate = Allocate;
  module.release = Release;
  module.pin = [](ExpertdDevice*, void*, uint64_t, ExpertdError*) {
    Note("pin");
    return EXPERTD_OK;
  };
  module.unpin = [](ExpertdDevice*, void*) { Note("unpin"); };
  module.create_stream = CreateStream;
  module.copy = Copy;
  module.wait = [](ExpertdStream* stream, uint64_t token, uint64_t timeout, ExpertdError* error) {
    if (OnFor(stream, "lost")) return Fail(error, EXPERTD_INTERNAL, "the card has left the bus");
    if (On("hold_wait") || (timeout == 0 && On("hold_poll"))) {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
      return EXPERTD_DEADLINE_EXCEEDED;
    }
    const ExpertdCode code = Cpu().wait(stream, token, timeout, error);
    if (code != EXPERTD_OK || !On("fail_wait")) return code;
    Drain(stream, error);  // A device that has failed writes nothing more, so callers free memory.
    return Fail(error, EXPERTD_INTERNAL, "an illegal address was used");
  };
  module.store_expert = [](ExpertdExperts* experts, int64_t index,
                           const ExpertdExpertSource* source, ExpertdError* error) {
    NoteAndHold("store");
    if (Owner(source->up.values.data))
      return Fail(error, EXPERTD_INTERNAL, "the source is on a device");
    return Cpu().store_expert(experts, index, source, error);
  };
  module.destroy_experts = [](ExpertdExperts* experts) {
    Cpu().destroy_experts(experts);
    Note("destroy_experts");
  };
  module.kernels = Kernels;
  if (On("other_abi")) ++module.abi_hash;
  if (On("sharing")) module.sharing = &Sharing();
  if (!On("no_peers")) module.peers = &kPeers;
  if (On("as_cuda")) ActAsCuda(module);
  return module;
}

}  // namespace

const ExpertdModule& Cpu() {
  static void* const library = dlopen((Folder() / "libexpertd_cpu.so").c_str(), RTLD_NOW);
  return *reinterpret_cast<decltype(&ExpertdGetModule)>(dlsym(library, "ExpertdGetModule"))();
}

void NoteAndHold(const std::string& event) {
  Note(event);
  while (On(("hold_" + event).c_str())) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

ExpertdCode Drain(ExpertdStream* stream, ExpertdError* error) {
  uint64_t token = 0;
  Cpu().record(stream, &token, error);
  return Cpu().wait(stream, token, 60'000'000'000, error);
}

void AddBlock(const ExpertdDevice* device, void* data, uint64_t bytes) {
  const std::lock_guard lock(mutex);
  blocks[static_cast<char*>(data)] = {device, bytes};
}

void RemoveBlock(void* data) {
  const std::lock_guard lock(mutex);
  blocks.erase(static_cast<char*>(data));
}

ExpertdCode CreateStream(ExpertdDevice* device, ExpertdStream** stream, ExpertdError* error) {
  const ExpertdCode code = Cpu().create_stream(device, stream, error);
  const std::lock_guard lock(mutex);
  streams[*stream] = device;
  return code;
}

}  // namespace expertd::test

const ExpertdModule* ExpertdGetModule() {
  static const ExpertdModule module = expertd::test::MakeModule();
  return &module;
}
