// Devices, memory and streams over SYCL. It is one file because SYCL's headers are slow to compile.

#include "kernels/gpu/xpu/runtime.h"
#include "expertd_abi_hash.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#include "kernels/gpu/common/experts.h"
#include "kernels/gpu/common/self_check.h"
#include "kernels/gpu/xpu/joint_matrix.h"

#if __has_include(<sycl/ext/oneapi/memory_export.hpp>)
#include <sycl/ext/oneapi/memory_export.hpp>
#define EXPERTD_SYCL_EXPORTS
#endif

namespace expertd::xpu {
namespace {

namespace experimental = sycl::ext::oneapi::experimental;
namespace intel = sycl::ext::intel::info::device;
namespace info = sycl::info::device;

constexpr size_t kAlignment = 256;

// Each GPU is listed by both Level Zero and OpenCL. A CPU must be asked for, so that work never
// moves to it unseen.
std::vector<sycl::device> FindDevices() {
  for (const sycl::backend backend :
       {sycl::backend::ext_oneapi_level_zero, sycl::backend::opencl}) {
    std::vector<sycl::device> gpus = sycl::device::get_devices(sycl::info::device_type::gpu);
    std::erase_if(gpus, [&](const sycl::device& gpu) {
      constexpr uint32_t kIntel = 0x8086;
      return gpu.get_backend() != backend || gpu.get_info<info::vendor_id>() != kIntel;
    });
    if (!gpus.empty()) return gpus;
  }
  const char* const selector = std::getenv("ONEAPI_DEVICE_SELECTOR");
  if (selector == nullptr || std::strstr(selector, ":cpu") == nullptr) return {};
  return sycl::device::get_devices(sycl::info::device_type::cpu);
}

// The runtime otherwise compiles each kernel at its first launch. It is left to do so on a CPU,
// where that takes long and only tests run.
void LoadKernels(const ExpertdDevice& device) {
  if (device.handle.is_cpu()) return;
  for (const sycl::kernel_id& id : sycl::get_kernel_ids()) {
    if (!sycl::is_compatible({id}, device.handle)) continue;
    try {
      sycl::get_kernel_bundle<sycl::bundle_state::executable>(device.context, {device.handle},
                                                              {id});
    } catch (const sycl::exception&) {
      continue;  // Its launch fails with the same cause; a matrix kernel's is the self-check.
    }
  }
}

bool CanExport([[maybe_unused]] const ExpertdDevice& device) {
#ifdef EXPERTD_SYCL_EXPORTS
  return device.handle.has(sycl::aspect::ext_oneapi_exportable_device_mem);
#else
  return false;
#endif
}

ExpertdCode DescribeDevice(ExpertdDevice* device, ExpertdDeviceInfo* about, ExpertdError* error) {
  return Guarded(__func__, error, [&] {
    const sycl::device& handle = device->handle;
    const gpu::Traits& traits = device->traits;
    *about = {.total_bytes = handle.get_info<info::global_mem_size>(),
              .compute_units = device->compute_units,
              .can_export = CanExport(*device)};
    about->free_bytes =
        handle.has(sycl::aspect::ext_intel_free_memory)
            ? handle.get_info<intel::free_memory>()
            : about->total_bytes - std::min<uint64_t>(device->allocated, about->total_bytes);
    if (handle.is_gpu() && handle.has(sycl::aspect::ext_intel_device_info_uuid)) {
      std::ranges::copy(handle.get_info<intel::uuid>(), about->uuid);
    }
    std::snprintf(about->description, sizeof about->description, "%s",
                  handle.is_cpu() ? "SYCL's CPU device" : handle.get_info<info::name>().c_str());
    std::snprintf(about->isa, sizeof about->isa, "%d lanes%s%s", traits.width,
                  traits.matrix.empty() ? "" : ", ", std::string(traits.matrix).c_str());
    return EXPERTD_OK;
  });
}

void AllocateExported([[maybe_unused]] const ExpertdDevice& device,
                      [[maybe_unused]] ExpertdAllocation& allocation) {
#ifdef EXPERTD_SYCL_EXPORTS
  constexpr auto kDescriptor = experimental::external_mem_handle_type::opaque_fd;
  constexpr int64_t kPageBytes = 2 << 20;  // An importer sees whole pages, so none is shared.
  allocation.bytes = RoundUp(allocation.bytes, kPageBytes);
  allocation.data = experimental::alloc_exportable_device_mem(
      kAlignment, allocation.bytes, kDescriptor, device.handle, device.context);
  if (allocation.data == nullptr) return;
  try {
    allocation.fd = experimental::export_device_mem_handle<kDescriptor>(
        allocation.data, device.handle, device.context);
  } catch (const sycl::exception&) {
    experimental::free_exportable_memory(allocation.data, device.handle, device.context);
    throw;
  }
  fcntl(allocation.fd, F_SETFD, FD_CLOEXEC);
#endif
}

ExpertdCode Allocate(ExpertdDevice* device, uint64_t bytes, int32_t exported,
                     ExpertdAllocation* allocation, ExpertdError* error) {
  return Guarded(__func__, error, [&] {
    *allocation = {nullptr, std::max<uint64_t>(bytes, 1), -1};
    if (exported == 0) {
      allocation->data = sycl::aligned_alloc_device(kAlignment, allocation->bytes, device->handle,
                                                    device->context);
    } else if (CanExport(*device)) {
      AllocateExported(*device, *allocation);
    } else {
      return Fail(error, EXPERTD_UNIMPLEMENTED, "SYCL cannot export this device's memory");
    }
    if (allocation->data == nullptr) {
      return Fail(error, EXPERTD_RESOURCE_EXHAUSTED,
                  "the device has no room for %.1f MiB; one allocation may have up to %.1f MiB",
                  bytes / 0x1p20, device->handle.get_info<info::max_mem_alloc_size>() / 0x1p20);
    }
    device->allocated += allocation->bytes;
    return EXPERTD_OK;
  });
}

// For functions that have nowhere to report a failure.
template <typename Work>
void Quietly(const Work& work) {
  ExpertdError ignored;
  Guarded("", &ignored, [&] { return work(), EXPERTD_OK; });
}

void Release(ExpertdDevice* device, const ExpertdAllocation* allocation) {
  device->allocated -= allocation->bytes;
  if (allocation->fd < 0) return Quietly([&] { sycl::free(allocation->data, device->context); });
#ifdef EXPERTD_SYCL_EXPORTS
  // That also ends the descriptor.
  Quietly([&] {
    experimental::free_exportable_memory(allocation->data, device->handle, device->context);
  });
#endif
}

// Kernels use no host memory (kernels/gpu/common/status_relay.h), so this only speeds copies up,
// and only on Level Zero.
ExpertdCode Pin(ExpertdDevice* device, void* data, uint64_t bytes, ExpertdError* /*error*/) {
  Quietly([&] { experimental::prepare_for_device_copy(data, bytes, device->context); });
  return EXPERTD_OK;
}

void Unpin(ExpertdDevice* device, void* data) {
  Quietly([&] { experimental::release_from_device_copy(data, device->context); });
}

ExpertdCode CreateStream(ExpertdDevice* device, ExpertdStream** created, ExpertdError* error) {
  return Guarded(__func__, error, [&] {
    const auto fault = std::make_shared<std::exception_ptr>();
    const auto keep_first = [fault](const sycl::exception_list& faults) {
      if (*fault == nullptr && faults.size() > 0) *fault = *faults.begin();
    };
    *created = new ExpertdStream{device, fault,
                                 sycl::queue(device->context, device->handle, keep_first,
                                             sycl::property::queue::in_order())};
    return EXPERTD_OK;
  });
}

void DestroyStream(ExpertdStream* stream) {
  Quietly([&] { stream->queue.wait_and_throw(); });
  delete stream;
}

ExpertdCode Copy(ExpertdStream* stream, const ExpertdCopy* copy, ExpertdError* error) {
  return Guarded(__func__, error, [&] {
    if (copy->rows <= 1 ||
        (copy->to_pitch == copy->row_bytes && copy->from_pitch == copy->row_bytes)) {
      stream->queue.memcpy(copy->to, copy->from, copy->rows * copy->row_bytes);
    } else {
      stream->queue.ext_oneapi_memcpy2d(copy->to, copy->to_pitch, copy->from, copy->from_pitch,
                                        copy->row_bytes, copy->rows);
    }
    return EXPERTD_OK;
  });
}

ExpertdCode Fill(ExpertdStream* stream, void* data, uint8_t value, uint64_t bytes,
                 ExpertdError* error) {
  return Guarded(__func__, error, [&] {
    stream->queue.memset(data, value, bytes);
    return EXPERTD_OK;
  });
}

ExpertdCode Record(ExpertdStream* stream, uint64_t* token, ExpertdError* error) {
  return Guarded(__func__, error, [&] {
    stream->pending.push_back(stream->queue.ext_oneapi_submit_barrier());
    *token = stream->finished + stream->pending.size();
    return EXPERTD_OK;
  });
}

bool IsDone(const sycl::event& event) {
  return event.get_info<sycl::info::event::command_execution_status>() ==
         sycl::info::event_command_status::complete;
}

// SYCL has no wait with a timeout, so this polls.
ExpertdCode Wait(ExpertdStream* stream, uint64_t token, uint64_t timeout_ns, ExpertdError* error) {
  return Guarded(__func__, error, [&] {
    const auto start = std::chrono::steady_clock::now();
    for (; stream->finished < token; ++stream->finished) {
      // A CPU device needs the core that would poll it, and works on the thread that waits.
      while (!stream->device->handle.is_cpu() && !IsDone(stream->pending.front())) {
        const std::chrono::nanoseconds waited = std::chrono::steady_clock::now() - start;
        if (static_cast<uint64_t>(waited.count()) >= timeout_ns) {
          return Fail(error, EXPERTD_DEADLINE_EXCEEDED, "the device is still working");
        }
        std::this_thread::yield();
      }
      stream->pending.front().wait_and_throw();
      stream->pending.pop_front();
    }
    stream->queue.throw_asynchronous();
    if (*stream->fault != nullptr) std::rethrow_exception(*stream->fault);
    return EXPERTD_OK;
  });
}

}  // namespace

ExpertdCode CountDevices(int32_t* count, ExpertdError* error) {
  *count = 0;
  const ExpertdCode code = Guarded("SYCL", error, [&] {
    *count = FindDevices().size();
    return *count > 0 ? EXPERTD_OK : Fail(error, EXPERTD_UNAVAILABLE, "SYCL finds no Intel GPU");
  });
  return code == EXPERTD_OK ? code : EXPERTD_UNAVAILABLE;
}

bool HasJointMatrix(int32_t index) {
  const sycl::device device = FindDevices().at(index);
  if (!device.is_gpu() || !device.has(sycl::aspect::ext_intel_matrix)) return false;
  const auto shapes = device.get_info<experimental::info::device::matrix_combinations>();
  const auto takes = [&](matrix::matrix_type type) {
    return std::ranges::any_of(shapes, [&](const matrix::combination& shape) {
      return shape.atype == type && shape.btype == type &&
             shape.ctype == matrix::matrix_type::fp32 && shape.dtype == shape.ctype &&
             (shape.msize == JointMatrix::kM || shape.max_msize >= JointMatrix::kM) &&
             shape.nsize == JointMatrix::kN && shape.ksize == JointMatrix::kK;
    });
  };
  return takes(matrix::matrix_type::bf16) && takes(matrix::matrix_type::fp16);
}

ExpertdCode OpenDevice(int32_t index, const gpu::Traits& traits, ExpertdDevice** opened,
                       ExpertdError* error) {
  return Guarded(__func__, error, [&] {
    const sycl::device handle = FindDevices().at(index);
    if (std::ranges::count(handle.get_info<info::sub_group_sizes>(), traits.width) == 0 ||
        !handle.has(sycl::aspect::usm_device_allocations) || !handle.has(sycl::aspect::atomic64) ||
        !handle.has(sycl::aspect::fp16)) {
      return Fail(error, EXPERTD_UNAVAILABLE,
                  "%.100s lacks one of: sub-groups of %d, device pointers, 64-bit atomics, f16",
                  handle.get_info<info::name>().c_str(), traits.width);
    }
    std::unique_ptr<ExpertdDevice> device(
        new ExpertdDevice{handle, sycl::context(handle), traits,
                          static_cast<int>(handle.get_info<info::max_compute_units>())});
    LoadKernels(*device);
    const ExpertdCode code = gpu::CheckMatrixKernels(device.get(), device->traits, error);
    if (code == EXPERTD_OK) *opened = device.release();
    return code;
  });
}

ExpertdModule MakeModule(const char* name) {
  ExpertdModule module{
      .abi_hash = EXPERTD_ABI_HASH,
      .name = name,
      .close_device = [](ExpertdDevice* device) { delete device; },
      .describe_device = DescribeDevice,
      .allocate = Allocate,
      .release = Release,
      .pin = Pin,
      .unpin = Unpin,
      .create_stream = CreateStream,
      .destroy_stream = DestroyStream,
      .pace = [](ExpertdStream* stream, const ExpertdPacer* pacer) { stream->pacer = *pacer; },
      .native_stream = [](ExpertdStream* stream) -> void* { return &stream->queue; },
      .copy = Copy,
      .fill = Fill,
      .record = Record,
      .wait = Wait,
  };
  gpu::AddExpertsFunctions(module);
  return module;
}

}  // namespace expertd::xpu

const expertd::gpu::Traits& expertd::gpu::TraitsOf(const ExpertdDevice& device) {
  return device.traits;
}
