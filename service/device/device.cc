#include "service/device/device.h"

#include <algorithm>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "kernels/abi/base/image.h"
#include "kernels/abi/base/support.h"
#include "kernels/layer/kernel_choice.h"
#include "kernels/layer/module.h"
#include "service/base/host_memory.h"
#include "service/base/status.h"
#include "spdlog/spdlog.h"

namespace expertd::service {

absl::Status Stream::Launch(const ExpertdKernel& kernel, const void* args, void* scratch) {
  return CallModule(kernel.launch, handle(), args, scratch);
}

absl::Status Stream::Copy(ExpertdCopy copy) {
  if (copy.rows == 0 || copy.row_bytes == 0) return absl::OkStatus();
  return CallModule(module_->copy, handle(), &copy);
}

absl::Status Stream::Copy(void* to, const void* from, uint64_t bytes) {
  return Copy({.to = to,
               .from = from,
               .row_bytes = bytes,
               .rows = 1,
               .to_pitch = bytes,
               .from_pitch = bytes});
}

absl::Status Stream::Fill(void* data, uint8_t value, uint64_t bytes) {
  if (bytes == 0) return absl::OkStatus();
  return CallModule(module_->fill, handle(), data, value, bytes);
}

absl::Status Stream::Send(absl::Span<const ExpertdCopy> copies, bool direct) {
  return CallModule(module_->peers->send, handle(), copies.data(),
                    static_cast<int32_t>(copies.size()), int32_t{direct});
}

absl::Status Stream::Follow(Stream& other) {
  return CallModule(module_->peers->follow, handle(), other.handle());
}

absl::Status Stream::Signal(ExpertdSignal signal) {
  return CallModule(module_->signal, handle(), &signal);
}

absl::StatusOr<Graph> Stream::Capture(absl::FunctionRef<absl::Status()> enqueue) {
  if (auto status = CallModule(module_->begin_graph, handle()); !status.ok()) return status;
  absl::Status enqueued = enqueue();
  ExpertdGraph* made = nullptr;
  if (auto status = CallModule(module_->end_graph, handle(), &made); !status.ok()) return status;
  Graph graph(made, module_->destroy_graph);
  if (!enqueued.ok()) return enqueued;
  return graph;
}

absl::Status Stream::Launch(const Graph& graph) {
  return CallModule(module_->launch_graph, handle(), graph.get());
}

absl::StatusOr<uint64_t> Stream::Record() {
  uint64_t token = 0;
  if (auto status = CallModule(module_->record, handle(), &token); !status.ok()) return status;
  return token;
}

absl::StatusOr<bool> Stream::Wait(uint64_t token, std::chrono::nanoseconds timeout) {
  // Not CallModule: a poll that comes too early is no error, and must not allocate one.
  ExpertdError error;
  const ExpertdCode code = module_->wait(handle(), token, timeout.count(), &error);
  if (code == EXPERTD_OK || code == EXPERTD_DEADLINE_EXCEEDED) return code == EXPERTD_OK;
  return absl::Status(static_cast<absl::StatusCode>(code), error.message);
}

absl::Status Stream::Await(uint64_t token) {
  while (true) {
    const absl::StatusOr<bool> done = Wait(token, std::chrono::seconds(1));
    if (!done.ok() || *done) return done.status();
  }
}

absl::Status Stream::Synchronize() {
  const absl::StatusOr<uint64_t> token = Record();
  return token.ok() ? Await(*token) : token.status();
}

absl::Status Experts::Store(int64_t index, ExpertdExpertSource source) {
  return CallModule(device_->module().store_expert, experts_.get(), index, &source);
}

absl::StatusOr<std::unique_ptr<Device>> Device::Open(const ExpertdModule& module, int index,
                                                     const DeviceOptions& options) {
  const ExpertdDeviceOptions plain = {
      .threads = options.threads,
      .max_isa = options.max_isa.empty() ? nullptr : options.max_isa.c_str(),
      .spin_us = static_cast<int32_t>(options.spin.count())};
  ExpertdDevice* handle = nullptr;
  ExpertdError error = {};
  const ExpertdCode code = module.open_device(index, &plain, &handle, &error);
  if (code != EXPERTD_OK) return absl::Status(static_cast<absl::StatusCode>(code), error.message);
  if (error.message[0] != '\0') spdlog::error("{}:{}: {}", module.name, index, error.message);
  std::unique_ptr<Device> device(new Device);
  device->module_ = &module;
  device->device_ = {handle, module.close_device};
  absl::Status status = CallModule(module.describe_device, handle, &device->info_);
  if (!status.ok()) return status;
  device->name_ = module.name;
  if (device->name_ != "cpu") absl::StrAppend(&device->name_, ":", index);
  return device;
}

absl::StatusOr<std::unique_ptr<Device>> Device::Open(const std::string& module_directory,
                                                     const std::string& name,
                                                     const DeviceOptions& options) {
  const std::pair<std::string, std::string> parts = absl::StrSplit(name, absl::MaxSplits(':', 1));
  const std::string& kind = parts.first;
  const std::vector<std::string> numbers = absl::StrSplit(parts.second, absl::MaxSplits('.', 1));
  int index = 0;
  uint32_t further = 0;
  const bool numbered = kind != "cpu" && std::ranges::all_of(kind, absl::ascii_isalnum) &&
                        absl::SimpleAtoi(numbers[0], &index) && index >= 0 &&
                        (numbers.size() == 1 || absl::SimpleAtoi(numbers[1], &further));
  if (name != "cpu" && !numbered) {
    return absl::InvalidArgumentError(
        absl::StrCat("\"", name, "\" is not a device name such as cpu or cuda:0"));
  }
  const absl::StatusOr<const ExpertdModule*> module = LoadModule(module_directory, kind);
  if (!module.ok()) return module.status();
  const absl::StatusOr<int> count = CountDevices(**module);
  if (!count.ok()) return count.status();
  if (index >= *count) {
    return absl::NotFoundError(
        absl::StrCat("there is no ", name, ": this machine has ", *count, " ", kind, " devices"));
  }
  EXPERTD_ASSIGN_OR_RETURN(std::unique_ptr<Device> device, Open(**module, index, options));
  if (further != 0) absl::StrAppend(&device->name_, ".", further);
  return device;
}

absl::StatusOr<bool> Device::Join(Device& other) {
  int32_t there = 0, back = 0;
  EXPERTD_RETURN_IF_ERROR(CallModule(module_->peers->connect, handle(), other.handle(), &there));
  EXPERTD_RETURN_IF_ERROR(CallModule(module_->peers->connect, other.handle(), handle(), &back));
  return there != 0 && back != 0;
}

std::string Device::module_build() const { return BuildIdOf(*module_); }

absl::StatusOr<uint64_t> Device::FreeBytes() const {
  if (is_host()) return AvailableHostBytes();
  ExpertdDeviceInfo now = {};
  if (auto status = CallModule(module_->describe_device, handle(), &now); !status.ok()) {
    return status;
  }
  return now.free_bytes;
}

uint64_t Device::Footprint(uint64_t bytes) const {
  constexpr uint64_t kGpuPage = 2 << 20;  // Small allocations share one.
  return is_host() || bytes < kGpuPage / 2 ? bytes : RoundUp(bytes, kGpuPage);
}

absl::StatusOr<Buffer> Device::Allocate(uint64_t bytes, AllocateOptions options) {
  Buffer buffer;
  if (bytes == 0) return buffer;
  ExpertdAllocation allocation = {};
  absl::Status status =
      CallModule(module_->allocate, handle(), bytes, int32_t{options.exported}, &allocation);
  if (!status.ok()) return status;
  buffer.allocation_ = allocation;
  buffer.owner_ = {allocation.data,
                   [this, allocation](void*) { module_->release(handle(), &allocation); }};
  return buffer;
}

absl::StatusOr<Pinning> Device::Pin(void* data, uint64_t bytes) {
  if (auto status = CallModule(module_->pin, handle(), data, bytes); !status.ok()) return status;
  return Pinning(data, [this](void* pinned) { module_->unpin(handle(), pinned); });
}

absl::StatusOr<Stream> Device::CreateStream() {
  ExpertdStream* stream = nullptr;
  if (auto status = CallModule(module_->create_stream, handle(), &stream); !status.ok()) {
    return status;
  }
  return Stream(module_, {stream, module_->destroy_stream});
}

absl::Status Device::CheckDType(const ExpertdExpertsSpec& spec) const {
  if (spec.dtype != EXPERTD_F32 || is_host()) return absl::OkStatus();
  return absl::UnimplementedError(
      absl::StrCat("the experts are f32, but ", name_, " needs bf16 or f16"));
}

Experts Device::Own(ExpertdExperts* made, const ExpertdExpertsSpec& spec, uint64_t bytes) {
  Experts experts;
  experts.device_ = this;
  experts.spec_ = spec;
  experts.bytes_ = bytes;
  experts.experts_ = {made, module_->destroy_experts};
  return experts;
}

absl::StatusOr<Experts> Device::CreateExperts(ExpertdExpertsSpec spec) {
  EXPERTD_RETURN_IF_ERROR(CheckDType(spec));
  ExpertdExperts* made = nullptr;
  uint64_t bytes = 0;
  EXPERTD_RETURN_IF_ERROR(CallModule(module_->create_experts, handle(), &spec, &made, &bytes));
  return Own(made, spec, bytes);
}

absl::StatusOr<Experts> Device::PlaceExperts(ExpertdExpertsSpec spec, void* memory) {
  EXPERTD_RETURN_IF_ERROR(CheckDType(spec));
  ExpertdExperts* made = nullptr;
  EXPERTD_RETURN_IF_ERROR(CallModule(module_->place_experts, handle(), &spec, memory, &made));
  return Own(made, spec, spec.experts * ImageBytes(spec));
}

absl::StatusOr<Buffer> Device::Import(FileDescriptor exported, uint64_t bytes) {
  void* data = nullptr;
  EXPERTD_RETURN_IF_ERROR(
      CallModule(module_->sharing->map_memory, handle(), exported.get(), bytes, &data));
  Buffer buffer;
  buffer.allocation_ = {data, bytes, exported.get()};
  buffer.owner_ = {data,
                   [this, bytes, kept = std::make_shared<FileDescriptor>(std::move(exported))](
                       void* mapped) { module_->sharing->unmap_memory(handle(), mapped, bytes); }};
  return buffer;
}

absl::StatusOr<KernelChoice> Device::ChooseKernel(ExpertdOp op, const void* args,
                                                  ops::Rounding rounding) {
  const ExpertdKernel* const* const kernels = module_->kernels(op);
  ExpertdError reason;
  const ExpertdKernel* const kernel =
      layer::PickKernel(kernels, handle(), args, rounding, [&](const ExpertdKernel& each) {
        if (each.supports(handle(), args, &reason) == EXPERTD_OK) return true;
        LogFallback(each, reason.message);
        return false;
      });
  if (kernel != nullptr) return KernelChoice{kernel, kernel->scratch_bytes(handle(), args)};
  return absl::UnimplementedError(absl::StrCat(name_, " has no kernel for this call",
                                               layer::Refusals(kernels, handle(), args)));
}

absl::StatusOr<KernelChoice> Device::ChooseMergedKernel(ExpertdOp op, const void* args,
                                                        uint8_t merge_class) const {
  ExpertdError reason;
  const ExpertdKernel* const kernel =
      layer::PickKernel(module_->kernels(op), handle(), args, [&](const ExpertdKernel& each) {
        return each.merge_class == merge_class &&
               each.supports(handle(), args, &reason) == EXPERTD_OK;
      });
  if (kernel != nullptr) return KernelChoice{kernel, kernel->scratch_bytes(handle(), args)};
  return absl::UnimplementedError(absl::StrCat(name_, " has no kernel for these calls together"));
}

void Device::LogFallback(const ExpertdKernel& refused, const char* reason) {
  const std::lock_guard lock(mutex_);
  if (logged_.insert(&refused).second) {
    spdlog::info("{}: passing over {}: {}", name_, refused.name, reason);
  }
}

}  // namespace expertd::service
