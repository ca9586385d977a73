#include "client/cpp/cuda/poisoner.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "client/cpp/base/macros.h"
#include "client/cpp/wire/host_tensor.h"

namespace expertd {
inline namespace api {
namespace {

// All ones are NaN or -1 in every dtype but one.
uint32_t PoisonByte(DType dtype) { return dtype == DType::kF8E4m3fnuz ? 0x80 : 0xff; }

struct Dimension {
  uint64_t count;
  uint64_t pitch;  // In bytes.
};

// `outer` are the dimensions outside a row, innermost first. A fill takes two.
void AppendFills(DeviceFill fill, absl::Span<const Dimension> outer, Doorbell::Fills& fills) {
  if (outer.size() > 2) {
    for (uint64_t i = 0; i < outer.back().count; ++i, fill.address += outer.back().pitch) {
      AppendFills(fill, outer.first(outer.size() - 1), fills);
    }
    return;
  }
  if (!outer.empty()) fill.rows = outer[0].count, fill.row_pitch = outer[0].pitch;
  if (outer.size() == 2) fill.planes = outer[1].count, fill.plane_pitch = outer[1].pitch;
  fills.push_back(fill);
}

// False unless the tensor lies within the `room` bytes at `fill.address`.
bool AppendStrided(const Tensor& tensor, uint64_t room, DeviceFill fill, Doorbell::Fills& fills) {
  if (tensor.strides.size() != tensor.shape.size()) return false;
  const uint64_t element = DTypeBytes(tensor.dtype);
  absl::InlinedVector<Dimension, 4> outer;
  uint64_t span = fill.row_bytes = element;
  for (size_t dim = tensor.shape.size(); dim-- > 0;) {
    const uint64_t count = tensor.shape[dim], stride = tensor.strides[dim];
    if (count == 1) continue;
    if (stride > (room - span) / element / (count - 1)) return false;
    span += (count - 1) * stride * element;
    if (outer.empty() && stride * element == fill.row_bytes) {
      fill.row_bytes *= count;
    } else {
      outer.push_back({count, stride * element});
    }
  }
  AppendFills(fill, outer, fills);
  return true;
}

}  // namespace

void Poisoner::Add(const Region& region) {
  const std::lock_guard lock(mutex_);
  regions_[region.id()] = {region.data(), region.bytes(), region.cuda_ordinal(), ++last_serial_};
}

void Poisoner::Remove(const Region& region) {
  std::unique_lock lock(mutex_);
  const auto node = regions_.extract(region.id());
  lock.unlock();
  if (!node) return;
  for (const auto& [words, view] : node.mapped().views) {
    words->GiveBack(view.guard);
    const CudaContext& context = words->context();
    // A kernel may have passed the guard already.
    context.Synchronize().IgnoreError();
    if (!view.registered) continue;
    const auto unregister = [&] {
      return context.cuda().Check(context.cuda().host_unregister(region.data()),
                                  "cuMemHostUnregister");
    };
    context.Run(unregister).IgnoreError();
  }
}

absl::StatusOr<Poisoner::View> Poisoner::MakeView(const Mapped& region, PinnedWords& words) {
  View view = {.address = reinterpret_cast<uint64_t>(region.data)};
  EXPERTD_CLIENT_ASSIGN(view.guard, words.Take());
  *view.guard.host = region.serial;
  if (region.cuda_ordinal) return view;
  const CudaDriver& cuda = words.context().cuda();
  // The caller, or another GPU's view, may have registered it already.
  const int result =
      cuda.host_register(region.data, region.bytes, CudaDriver::kPortable | CudaDriver::kDeviceMap);
  view.registered = result == 0;
  absl::Status status =
      cuda.Check(result == CudaDriver::kAlreadyRegistered ? 0 : result, "cuMemHostRegister");
  if (status.ok()) {
    status = cuda.Check(cuda.host_device_pointer(&view.address, region.data, 0),
                        "cuMemHostGetDevicePointer");
  }
  if (status.ok()) return view;
  if (view.registered) cuda.host_unregister(region.data);
  words.GiveBack(view.guard);
  return status;
}

absl::Status Poisoner::Cover(const char* name, const Tensor& output,
                             const std::shared_ptr<PinnedWords>& words, Doorbell::Fills& fills) {
  if (output.dtype == DType::kAbsent) return absl::OkStatus();
  DeviceFill fill = {.address = reinterpret_cast<uint64_t>(output.data),
                     .byte = PoisonByte(output.dtype)};
  EXPERTD_CLIENT_ASSIGN(fill.row_bytes, DenseBytesAnywhere(name, output));
  if (fill.row_bytes == 0) return absl::OkStatus();
  if (!output.region) {
    fills.push_back(fill);
    return absl::OkStatus();
  }

  const auto [id, offset] = *output.region;
  const std::lock_guard lock(mutex_);
  const auto found = regions_.find(id);
  if (found == regions_.end()) {
    return absl::NotFoundError(absl::StrCat(
        name, " is in region ", id,
        ", which has been released or is not mapped, but a stream-ordered call's outputs must be"));
  }
  Mapped& region = found->second;
  const int ordinal = words->context().ordinal();
  if (region.cuda_ordinal.value_or(ordinal) != ordinal) {
    return absl::InvalidArgumentError(absl::StrCat(name, " is on GPU ",
                                                   region.cuda_ordinal.value_or(0),
                                                   ", but the stream is on GPU ", ordinal));
  }
  auto view = region.views.find(words);
  if (view == region.views.end()) {
    const absl::StatusOr<View> made = MakeView(region, *words);
    if (!made.ok()) return made.status();
    view = region.views.emplace(words, *made).first;
  }
  fill.address = view->second.address + offset;
  fill.guard = view->second.guard.address;
  fill.serial = region.serial;
  const uint64_t room = region.bytes - std::min(offset, region.bytes);
  if (fill.row_bytes <= room) {
    if (output.strides.empty()) fills.push_back(fill);
    if (output.strides.empty() || AppendStrided(output, room, fill, fills)) return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrCat("the shape and strides of ", name,
                                                 " do not fit the ", room,
                                                 " bytes from its offset to its region's end"));
}

}  // namespace api
}  // namespace expertd
