#include "client/cpp/mapped/operands.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "client/cpp/base/macros.h"
#include "kernels/ops/tensor.h"

namespace expertd {
inline namespace api {
namespace {

bool Overlap(const Operands::Operand& a, const Operands::Operand& b) {
  const auto first = reinterpret_cast<uintptr_t>(a.view->data);
  const auto second = reinterpret_cast<uintptr_t>(b.view->data);
  return first < second + b.bytes && second < first + a.bytes;
}

}  // namespace

absl::Status Operands::FindOverlaps() {
  for (const Operand& output : operands_) {
    for (Operand& other : operands_) {
      if (!output.output || &other == &output || !Overlap(output, other)) continue;
      // A dense input can be copied first, as it would be on its way to the daemon.
      other.overwritten = !other.output && ops::IsDense(*other.view);
      if (!other.overwritten)
        return absl::FailedPreconditionError(absl::StrCat(output.name, " overlaps ", other.name));
    }
  }
  return absl::OkStatus();
}

absl::Status Operands::Add(const Field& field, const GpuRegions& regions) {
  const auto& [name, tensor, view, output, strided] = field;
  if (tensor.dtype == DType::kAbsent) return absl::OkStatus();
  const auto refuse = [&field](const char* why) {
    return absl::FailedPreconditionError(absl::StrCat(field.name, why));
  };
  const size_t rank = tensor.shape.size();
  if (rank == 0 || rank > EXPERTD_MAX_RANK ||
      (!tensor.strides.empty() && tensor.strides.size() != rank))
    return refuse(" has an impossible shape");
  view = ops::DenseView(nullptr, static_cast<ExpertdDType>(tensor.dtype), tensor.shape);
  std::ranges::copy(tensor.strides, view.strides);
  const absl::StatusOr<uint64_t> bytes = ops::ByteSpan(name, view);
  if (!bytes.ok()) return absl::FailedPreconditionError(bytes.status().message());
  if (*bytes == 0) return absl::OkStatus();

  if (tensor.region) {
    const auto found = regions.find(tensor.region->region);
    if (found == regions.end() || found->second.ordinal != ordinal_)
      return refuse(" is in a region that is not mapped on the stream's GPU");
    const GpuRegion& region = found->second;
    const uint64_t offset = tensor.region->offset;
    if (offset > region.bytes || *bytes > region.bytes - offset)
      return refuse(" does not fit its region");
    view.data = region.data + offset;
    mappings_.push_back(region.mapping);
  } else if (tensor.cuda && tensor.data != nullptr && (strided || ops::IsDense(view))) {
    view.data = tensor.data;
  } else {
    return refuse(" is neither in a region nor dense CUDA memory");
  }
  if (reinterpret_cast<uintptr_t>(view.data) % ElementBytes(view.dtype) != 0)
    return refuse(" is not aligned to its elements");
  if (view.shape[rank - 1] == 1) view.strides[rank - 1] = 1;
  if (view.strides[rank - 1] != 1) return refuse(" has gaps in its last dimension");
  operands_.push_back({name, &view, *bytes, output});
  return absl::OkStatus();
}

}  // namespace api
}  // namespace expertd
