// The module's table: one device, which is the host.

#include "kernels/abi/module.h"

#include <algorithm>
#include <chrono>
#include <cinttypes>
#include <cstdio>
#include <cstring>
#include <string>

#include "expertd_abi_hash.h"
#include "kernels/cpu/moe/experts.h"
#include "kernels/cpu/runtime/device.h"
#include "kernels/cpu/runtime/host.h"
#include "kernels/cpu/runtime/ops.h"
#include "kernels/cpu/runtime/pages.h"

namespace expertd::cpu {
namespace {

constexpr int kMaxThreads = 4096;
constexpr int64_t kCopyPieceBytes = 1 << 20;

ExpertdCode CountDevices(int32_t* count, ExpertdError*) {
  *count = 1;
  return EXPERTD_OK;
}

ExpertdCode OpenDevice(int32_t index, const ExpertdDeviceOptions* options, ExpertdDevice** device,
                       ExpertdError* error) {
  if (index != 0) {
    return Fail(error, EXPERTD_INVALID_ARGUMENT, "there is no CPU device %d, only 0", index);
  }
  if (options->threads < 0 || options->threads > kMaxThreads) {
    return Fail(error, EXPERTD_INVALID_ARGUMENT, "threads is %d, but must be from 0 to %d",
                options->threads, kMaxThreads);
  }
  return Guarded(error, [&] {
    if (const ExpertdCode code = CheckIsaName(options->max_isa, error)) return code;
    const int threads = options->threads > 0 ? options->threads : UsableCpus();
    *device = reinterpret_cast<ExpertdDevice*>(
        new Device(options->max_isa, SpreadThreads(threads, AllowedCpus()),
                   std::chrono::microseconds(options->spin_us)));
    return EXPERTD_OK;
  });
}

std::string Describe(const Device& device) {
  const int threads = device.pool.threads();
  const size_t nodes = device.pool.nodes().size();
  std::string text = CpuModel().substr(0, 60) + ", " + std::to_string(threads) + " thread";
  if (threads > 1) text += "s";
  if (nodes > 1) text += " on " + std::to_string(nodes) + " NUMA nodes";
  if (!device.choice.fault().empty()) text.append("; ").append(device.choice.fault());
  return text;
}

ExpertdCode DescribeDevice(ExpertdDevice* handle, ExpertdDeviceInfo* info, ExpertdError* error) {
  return Guarded(error, [&] {
    const Device& device = Unwrap(handle);
    const HostMemory memory = ReadHostMemory();
    *info = {.total_bytes = memory.total_bytes,
             .free_bytes = memory.free_bytes,
             .compute_units = device.pool.threads(),
             .host_memory = 1};
    std::snprintf(info->description, sizeof info->description, "%s", Describe(device).c_str());
    std::snprintf(info->isa, sizeof info->isa, "%s", device.choice.Best().name);
    return EXPERTD_OK;
  });
}

ExpertdCode Allocate(ExpertdDevice*, uint64_t bytes, int32_t exported,
                     ExpertdAllocation* allocation, ExpertdError* error) {
  if (exported) return Fail(error, EXPERTD_UNIMPLEMENTED, "a CPU device exports no memory");
  return Guarded(error, [&] {
    Pages pages;
    if (const ExpertdCode code = MapPages(bytes, &pages, error)) return code;
    allocation->bytes = pages.get_deleter().bytes;
    allocation->data = pages.release();
    allocation->fd = -1;
    return EXPERTD_OK;
  });
}

ExpertdCode CreateStream(ExpertdDevice* device, ExpertdStream** stream, ExpertdError* error) {
  return Guarded(error, [&] {
    *stream = reinterpret_cast<ExpertdStream*>(new DeviceStream{Unwrap(device), {}});
    return EXPERTD_OK;
  });
}

ExpertdCode Copy(ExpertdStream* stream, const ExpertdCopy* borrowed, ExpertdError* error) {
  const auto job = [&pool = Unwrap(stream).device.pool, copy = *borrowed] {
    const int64_t row_bytes = copy.row_bytes;
    const int64_t pieces = CeilDiv(row_bytes, kCopyPieceBytes);
    pool.ForEachRow(copy.rows * pieces, std::min(row_bytes, kCopyPieceBytes), [&](int64_t piece) {
      const int64_t row = piece / pieces;
      const int64_t offset = piece % pieces * kCopyPieceBytes;
      std::memcpy(static_cast<char*>(copy.to) + row * copy.to_pitch + offset,
                  static_cast<const char*>(copy.from) + row * copy.from_pitch + offset,
                  std::min(row_bytes - offset, kCopyPieceBytes));
    });
  };
  return Enqueue(stream, job, error);
}

ExpertdCode Fill(ExpertdStream* stream, void* data, uint8_t value, uint64_t bytes,
                 ExpertdError* error) {
  const auto job = [=, &pool = Unwrap(stream).device.pool] {
    pool.ForEachRow(CeilDiv(bytes, kCopyPieceBytes), kCopyPieceBytes, [&](int64_t piece) {
      const int64_t offset = piece * kCopyPieceBytes;
      std::memset(static_cast<char*>(data) + offset, value,
                  std::min<int64_t>(bytes - offset, kCopyPieceBytes));
    });
  };
  return Enqueue(stream, job, error);
}

ExpertdCode Record(ExpertdStream* stream, uint64_t* token, ExpertdError*) {
  *token = Unwrap(stream).jobs.Record();
  return EXPERTD_OK;
}

ExpertdCode Wait(ExpertdStream* stream, uint64_t token, uint64_t timeout_ns, ExpertdError* error) {
  // Over a century, and still safe to add to the clock.
  const std::chrono::nanoseconds timeout(std::min(timeout_ns, uint64_t{1} << 62));
  if (Unwrap(stream).jobs.Wait(token, timeout)) return EXPERTD_OK;
  return Fail(error, EXPERTD_DEADLINE_EXCEEDED, "the stream's work is not done yet");
}

ExpertdCode CreateExperts(ExpertdDevice* device, const ExpertdExpertsSpec* spec,
                          ExpertdExperts** handle, uint64_t* bytes, ExpertdError* error) {
  return Guarded(error, [&] {
    auto experts = std::make_unique<Experts>(Unwrap(device), *spec);
    if (const ExpertdCode code = experts->Allocate(error)) return code;
    *bytes = experts->bytes();
    *handle = reinterpret_cast<ExpertdExperts*>(experts.release());
    return EXPERTD_OK;
  });
}

ExpertdCode PlaceExperts(ExpertdDevice* device, const ExpertdExpertsSpec* spec, void* memory,
                         ExpertdExperts** handle, ExpertdError* error) {
  return Guarded(error, [&] {
    *handle = reinterpret_cast<ExpertdExperts*>(
        new Experts(Unwrap(device), *spec, LayOutImages(*spec, memory)));
    return EXPERTD_OK;
  });
}

ExpertdCode StoreExpert(ExpertdExperts* handle, int64_t index, const ExpertdExpertSource* source,
                        ExpertdError* error) {
  Experts& experts = Unwrap(handle);
  if (index < 0 || index >= experts.spec().experts) {
    return Fail(error, EXPERTD_INVALID_ARGUMENT,
                "the expert to store is %" PRId64 ", but these weights have %" PRId64 " experts",
                index, experts.spec().experts);
  }
  if (experts.IsStored(index)) {
    return Fail(error, EXPERTD_INVALID_ARGUMENT, "expert %" PRId64 " is already stored", index);
  }
  return Guarded(error, [&] {
    experts.Store(index, *source);
    return EXPERTD_OK;
  });
}

constexpr ExpertdModule kModule = {
    .abi_hash = EXPERTD_ABI_HASH,
    .name = "cpu",
    .count_devices = CountDevices,
    .open_device = OpenDevice,
    .close_device = [](ExpertdDevice* device) { delete &Unwrap(device); },
    .describe_device = DescribeDevice,
    .allocate = Allocate,
    .release = [](ExpertdDevice*,
                  const ExpertdAllocation* held) { Unmap{held->bytes}(held->data); },
    .pin = [](ExpertdDevice*, void*, uint64_t, ExpertdError*) { return EXPERTD_OK; },
    .unpin = [](ExpertdDevice*, void*) {},
    .create_stream = CreateStream,
    .destroy_stream = [](ExpertdStream* stream) { delete &Unwrap(stream); },
    .pace = [](ExpertdStream* stream, const ExpertdPacer* pacer) { Unwrap(stream).pacer = *pacer; },
    .native_stream = [](ExpertdStream*) -> void* { return nullptr; },
    .copy = Copy,
    .fill = Fill,
    .record = Record,
    .wait = Wait,
    .create_experts = CreateExperts,
    .place_experts = PlaceExperts,
    .store_expert = StoreExpert,
    .destroy_experts = [](ExpertdExperts* experts) { delete &Unwrap(experts); },
    .kernels = Kernels,
};

}  // namespace
}  // namespace expertd::cpu

const ExpertdModule* ExpertdGetModule() { return &expertd::cpu::kModule; }
