// Owners for what a module makes. A Device outlives everything made from it.

#ifndef EXPERTD_SERVICE_DEVICE_DEVICE_H_
#define EXPERTD_SERVICE_DEVICE_DEVICE_H_

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "kernels/abi/module.h"
#include "kernels/ops/step.h"
#include "service/base/file_descriptor.h"

namespace expertd::service {

template <typename T>
using Owned = std::unique_ptr<T, std::function<void(T*)>>;

// Device memory, aligned to 256 bytes, that may hold anything. Empty by default.
class Buffer {
 public:
  char* data() const { return static_cast<char*>(owner_.get()); }
  // At least what was asked for.
  uint64_t bytes() const { return owner_ ? allocation_.bytes : 0; }
  // Borrowed; -1 unless the buffer was exported or imported.
  int fd() const { return owner_ ? allocation_.fd : -1; }

 private:
  friend class Device;
  ExpertdAllocation allocation_ = {};
  Owned<void> owner_;
};

// While it lives, the device can address a range of host memory. Empty by default.
using Pinning = Owned<void>;

using Graph = Owned<ExpertdGraph>;

// An ordered queue of work, used by one thread at a time. Its destructor waits for that work.
class Stream {
 public:
  absl::Status Launch(const ExpertdKernel& kernel, const void* args, void* scratch);
  // Between the device's memory and itself or the host's.
  absl::Status Copy(ExpertdCopy copy);
  absl::Status Copy(void* to, const void* from, uint64_t bytes);
  absl::Status Fill(void* data, uint8_t value, uint64_t bytes);

  // These two are for devices that can Join each other. See ExpertdPeers.
  absl::Status Send(absl::Span<const ExpertdCopy> copies, bool direct);
  absl::Status Follow(Stream& other);

  // These three are for a device that replays().
  absl::Status Signal(ExpertdSignal signal);
  // Records what `enqueue` does to the stream, without running it.
  absl::StatusOr<Graph> Capture(absl::FunctionRef<absl::Status()> enqueue);
  absl::Status Launch(const Graph& graph);

  // A token for the work enqueued so far.
  absl::StatusOr<uint64_t> Record();
  // Whether that work finished within `timeout`; 0 polls.
  absl::StatusOr<bool> Wait(uint64_t token, std::chrono::nanoseconds timeout);
  // Returns once that work is done. The daemon's watchdog bounds the wait.
  absl::Status Await(uint64_t token);
  // Returns once all the work enqueued so far is done.
  absl::Status Synchronize();

  // Call it before any work is enqueued.
  void Pace(const ExpertdPacer& pacer) { module_->pace(handle(), &pacer); }

  ExpertdStream* handle() const { return stream_.get(); }

 private:
  friend class Device;
  Stream(const ExpertdModule* module, Owned<ExpertdStream> stream)
      : module_(module), stream_(std::move(stream)) {}

  const ExpertdModule* module_;
  Owned<ExpertdStream> stream_;
};

class Device;

// One layer's expert weights, in the device's memory and layout.
class Experts {
 public:
  // Returns when the expert is in place.
  absl::Status Store(int64_t index, ExpertdExpertSource source);

  const ExpertdExperts* handle() const { return experts_.get(); }
  const ExpertdExpertsSpec& spec() const { return spec_; }
  Device& device() const { return *device_; }
  uint64_t bytes() const { return bytes_; }

 private:
  friend class Device;
  Experts() = default;

  Device* device_ = nullptr;
  ExpertdExpertsSpec spec_ = {};
  uint64_t bytes_ = 0;
  Owned<ExpertdExperts> experts_;
};

struct DeviceOptions {
  int threads = 0;                   // Of a CPU device; 0 for as many as the process may use.
  std::string max_isa;               // Such as "avx2" or "sm_80"; empty for no cap.
  std::chrono::microseconds spin{};  // See ExpertdDeviceOptions.
};

struct AllocateOptions {
  bool exported = false;  // Gives the buffer a descriptor that another process can map.
};

struct KernelChoice {
  const ExpertdKernel* kernel;
  uint64_t scratch_bytes;
};

// Safe to use from several threads.
class Device {
 public:
  static absl::StatusOr<std::unique_ptr<Device>> Open(const ExpertdModule& module, int index,
                                                      const DeviceOptions& options = {});
  // By name: "cpu" or "cuda:0". "cuda:0.1" is a further device on that card. An error says why the
  // device is absent.
  static absl::StatusOr<std::unique_ptr<Device>> Open(const std::string& module_directory,
                                                      const std::string& name,
                                                      const DeviceOptions& options = {});

  const std::string& name() const { return name_; }
  // As of opening.
  const ExpertdDeviceInfo& info() const { return info_; }
  bool is_host() const { return info_.host_memory != 0; }
  // Whether its streams have signals and graphs.
  bool replays() const { return module_->signal != nullptr; }
  // Whether frontends can map weights on it.
  bool shares() const { return module_->sharing != nullptr && info_.can_export != 0; }
  // Whether one call can run on both at once.
  bool CanJoin(const Device& other) const {
    return module_->peers != nullptr && module_ == other.module_;
  }
  // Before such a call. Tells whether each can write the other's memory itself.
  absl::StatusOr<bool> Join(Device& other);
  absl::string_view uuid() const {
    return {reinterpret_cast<const char*>(info_.uuid), sizeof info_.uuid};
  }
  std::string module_build() const;
  absl::StatusOr<uint64_t> FreeBytes() const;
  // How much of the device's memory an allocation of `bytes` takes.
  uint64_t Footprint(uint64_t bytes) const;

  absl::StatusOr<Buffer> Allocate(uint64_t bytes, AllocateOptions options = {});
  // Pins whole pages of host memory, which must outlive the result.
  absl::StatusOr<Pinning> Pin(void* data, uint64_t bytes);
  absl::StatusOr<Stream> CreateStream();
  absl::StatusOr<Experts> CreateExperts(ExpertdExpertsSpec spec);
  // On images in `memory`, which is borrowed. Several threads may store these at once.
  absl::StatusOr<Experts> PlaceExperts(ExpertdExpertsSpec spec, void* memory);
  // For a device that shares(). See ExpertdSharing.
  absl::StatusOr<Buffer> Import(FileDescriptor exported, uint64_t bytes);

  // Of the op's kernels that support `args` and that `rounding` allows, the first that is
  // preferred, or else the first. A kernel that is passed over for lack of support is logged once,
  // with its reason. UNIMPLEMENTED and all the reasons if none supports them.
  absl::StatusOr<KernelChoice> ChooseKernel(ExpertdOp op, const void* args,
                                            ops::Rounding rounding = {});
  absl::StatusOr<KernelChoice> ChooseKernel(const ops::Step& step) {
    return ChooseKernel(step.op(), step.args(), step.rounding());
  }
  // The same for merged calls, among the kernels of one merge class.
  absl::StatusOr<KernelChoice> ChooseMergedKernel(ExpertdOp op, const void* args,
                                                  uint8_t merge_class) const;

  const ExpertdModule& module() const { return *module_; }
  ExpertdDevice* handle() const { return device_.get(); }

 private:
  Device() = default;
  absl::Status CheckDType(const ExpertdExpertsSpec& spec) const;
  Experts Own(ExpertdExperts* made, const ExpertdExpertsSpec& spec, uint64_t bytes);
  void LogFallback(const ExpertdKernel& refused, const char* reason);

  const ExpertdModule* module_ = nullptr;
  Owned<ExpertdDevice> device_;
  std::string name_;
  ExpertdDeviceInfo info_ = {};

  std::mutex mutex_;
  std::set<const ExpertdKernel*> logged_;  // Guarded by mutex_.
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_DEVICE_DEVICE_H_
