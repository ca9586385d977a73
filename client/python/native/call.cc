#include "client/python/native/call.h"

#include <algorithm>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "client/cpp/cuda/stream_mark.h"
#include "client/cpp/transport/in_place.h"
#include "client/python/native/signals.h"
#include "client/python/native/support.h"

namespace expertd::python {
namespace {

bool FitsRegionLayout(const Tensor& tensor, uint64_t offset) {
  return offset % DTypeBytes(tensor.dtype) == 0 &&
         (tensor.strides.empty() ||
          (tensor.strides.back() == 1 && std::ranges::min(tensor.strides) >= 0));
}

struct Options {
  CallOptions call;
  nb::handle report;
  bool stream_ordered = false;
};

Door DoorOf(nb::handle name) {
  const std::optional<Door> door = DoorNamed(nb::str(name).c_str());
  if (door) return *door;
  Check(absl::InvalidArgumentError(
      absl::StrCat("door is ", nb::repr(name).c_str(),
                   ", but must be one of 'auto', 'unary', 'stream', 'ring'")));
  return Door::kAuto;
}

Options Parse(const nb::dict& given) {
  Options options;
  for (const auto [key, value] : given) {
    const std::string_view name = nb::borrow<nb::str>(key).c_str();
    if (name == "timeout") {
      options.call.timeout = TimeoutOf(value);
    } else if (name == "device") {
      if (!value.is_none()) options.call.device = nb::str(value).c_str();
    } else if (name == "merge") {
      options.call.merge = nb::cast<bool>(nb::bool_(value));
    } else if (name == "stream_ordered") {
      options.stream_ordered = nb::cast<bool>(nb::bool_(value));
    } else if (name == "door") {
      options.call.door = DoorOf(value);
    } else if (name == "report") {
      options.call.report = !value.is_none();
      options.report = value;
    } else {
      throw nb::type_error(
          absl::StrCat("unexpected keyword argument '", std::string(name), "'").c_str());
    }
  }
  return options;
}

// A mapped launch's scratch, from torch's allocator, on the stream that torch now has for the GPU.
// torch gives it only to that stream's later work once it is freed, and keeps it for a graph.
class TorchScratch {
 public:
  explicit TorchScratch(int ordinal) : ordinal_(ordinal) {}

  // Without the GIL.
  absl::StatusOr<void*> Allocate(uint64_t bytes) {
    return ParkedAtShutdown([&]() -> absl::StatusOr<void*> {
      const PyGILState_STATE state = PyGILState_Ensure();
      void* data = nullptr;
      try {
        tensor_ = nb::module_::import_("expertd._core._arrays").attr("scratch")(bytes, ordinal_);
        data = PyLong_AsVoidPtr(tensor_.attr("data_ptr")().ptr());
      } catch (nb::python_error& error) {
        raised_.emplace(std::move(error));
      }
      PyGILState_Release(state);
      if (raised_)
        return absl::ResourceExhaustedError("torch has no memory for the call's scratch");
      return data;
    });
  }

  // Raises what torch has, if it has.
  void Rethrow() {
    if (raised_) throw std::move(*raised_);
  }

 private:
  const int ordinal_;
  nb::object tensor_;
  std::optional<nb::python_error> raised_;
};

}  // namespace

Timeout TimeoutOf(nb::handle seconds) {
  if (seconds.is_none()) return std::nullopt;
  double value = 0;
  if (!nb::try_cast(seconds, value) || !(value >= 0)) {
    throw nb::type_error(
        absl::StrCat("timeout is ", nb::repr(seconds).c_str(), ", not a number of seconds")
            .c_str());
  }
  return absl::Seconds(value);
}

Call::Call(const Session& session, bool borrow_host)
    : session_(session), borrow_host_(borrow_host) {
  session.CheckOpen();
}

void Call::Bind(nb::handle objects, Access access, std::span<const Field> fields) {
  if (!nb::isinstance<nb::tuple>(objects) || nb::len(objects) != fields.size()) {
    std::string names;
    for (const Field& field : fields)
      absl::StrAppend(&names, names.empty() ? "" : ", ", field.name);
    throw nb::type_error(absl::StrCat("expected a tuple of ", names).c_str());
  }
  const Field* field = fields.data();
  for (const nb::handle object : nb::borrow<nb::tuple>(objects)) {
    if (nb::isinstance<Remote>(object)) {
      field->tensor = nb::cast<const Remote&>(object).View(field->name, session_);
    } else if (!object.is_none()) {
      Imported imported = Import(field->name, object, access);
      if (!Place(imported)) {
        unstaged_ |= 1U << bound_;
        imported.tensor.cuda = imported.cuda;
        if (imported.cuda && imported.tensor.strides.empty()) dense_cuda_ |= 1U << bound_;
      }
      NoteStream(imported);
      field->tensor = std::move(imported.tensor);
    }
    if (access == Access::kWrite && field->tensor.region && !session_.IsScratch(field->tensor.data))
      writes_callers_region_ = true;
    ++field;
    ++bound_;
  }
}

void Call::UseCacheInPlace() {
  own_cache_ = true;
  unstaged_ &= ~1U;
}

bool Call::Place(Imported& imported) {
  Tensor& tensor = imported.tensor;
  // It travels inline, and its address is never read.
  if (std::ranges::count(tensor.shape, 0) > 0) return true;
  if (!imported.on_host && !imported.cuda) return false;
  const Region* const region = session_.Find(tensor.data);
  const uint64_t offset =
      region == nullptr ? 0 : static_cast<char*>(tensor.data) - static_cast<char*>(region->data());
  if (region == nullptr || !FitsRegionLayout(tensor, offset))
    return borrow_host_ && imported.on_host;
  tensor.region = region->At(offset);
  const auto is_same = [&](const auto& other) {
    return other.first->cuda_ordinal() == region->cuda_ordinal() && other.second == imported.stream;
  };
  if (imported.cuda && std::ranges::none_of(streams_, is_same)) {
    streams_.emplace_back(region, imported.stream);
  }
  return true;
}

void Call::NoteStream(const Imported& imported) {
  const std::optional<CudaStream> own =
      imported.stream ? std::optional(CudaStream{*imported.stream, imported.ordinal})
                      : std::nullopt;
  if (!stream_) stream_ = own;
  if (std::ranges::count(imported.tensor.shape, 0) == 0) all_on_stream_ &= own && own == stream_;
}

const char* Call::Obstacle(const CallOptions& options) const {
  if (!session_.client().orders_streams()) {
    return "that needs the Unix socket of one daemon that takes stream-ordered calls";
  }
  if (!all_on_stream_) return "its tensors are not all on that GPU";
  if (options.report) return "it asks for a report";
  if (options.door == Door::kAuto || options.door == Door::kRing) return nullptr;
  return "it asks for another door than the ring";
}

void Call::Run(absl::FunctionRef<absl::Status()> work) const {
  const StagedOutputsScope staged(!writes_callers_region_);
  const bool may_wait_long = session_.has_enqueued();
  const absl::Status status = Interruptibly([&] {
    for (const auto& [region, stream] : streams_) {
      // The driver's own wait is a little faster, but cannot be interrupted.
      absl::Status waited = stream && may_wait_long
                                ? AwaitStream({*stream, region->cuda_ordinal().value_or(0)})
                                : region->Synchronize(stream);
      if (!waited.ok()) return waited;
    }
    return work();
  });
  // Closed meanwhile, the session may have unshared a region before the daemon wrote it.
  session_.CheckOpen();
  Check(status);
}

uint32_t Call::RunOp(const nb::dict& options,
                     absl::FunctionRef<Client::Result(const CallOptions&)> op) const {
  Options parsed = Parse(options);
  if (const bool captured = stream_ && IsCapturing(*stream_);
      captured || (stream_ && parsed.stream_ordered)) {
    const char* const obstacle = Obstacle(parsed.call);
    if (obstacle == nullptr) {
      if (const uint32_t strided = unstaged_ & ~dense_cuda_) return strided | kStageDensely;
      parsed.call.stream = stream_;
      session_.NoteEnqueued();
      TorchScratch scratch(stream_->ordinal);
      parsed.call.allocate = [&scratch](uint64_t bytes) { return scratch.Allocate(bytes); };
      const absl::Status enqueued = Interruptibly([&] { return op(parsed.call).status(); });
      scratch.Rethrow();
      if (enqueued.ok() || captured || absl::IsDeadlineExceeded(enqueued) ||
          IsEarlierFailure(enqueued) || IsMappingRefusal(enqueued) || own_cache_) {
        Check(enqueued);
        return 0;
      }
      // It may lack only a ring, a buffer or a recent driver. Any other fault will show again.
      parsed.call.stream.reset();
      parsed.call.allocate = nullptr;
    } else if (captured) {
      Check(absl::UnimplementedError(
          absl::StrCat("the call cannot be captured in a CUDA graph: ", obstacle)));
    }
  }
  if (own_cache_) {
    const char* const obstacle = Obstacle(parsed.call);
    Check(absl::InvalidArgumentError(absl::StrCat(
        "cache is not in a region of this client, so the call must be stream-ordered",
        obstacle == nullptr ? ": pass stream_ordered=True" : ", but ", obstacle ? obstacle : "")));
  }
  if (unstaged_ != 0) return unstaged_;
  Client::Result result;
  Run([&] {
    result = op(parsed.call);
    return result.status();
  });
  if (parsed.call.report) {
    nb::list kernels;
    for (const std::string& kernel : result->kernels) kernels.append(kernel.c_str());
    parsed.report.attr("device") = result->device.c_str();
    parsed.report.attr("kernels") = kernels;
    parsed.report.attr("door") = std::string(DoorName(result->door)).c_str();
    parsed.report.attr("batch_calls") = result->batch_calls;
    parsed.report.attr("queued") = absl::ToDoubleSeconds(result->queued);
    parsed.report.attr("on_device") = absl::ToDoubleSeconds(result->on_device);
  }
  return 0;
}

}  // namespace expertd::python
