#include "service/device/staging.h"

#include <algorithm>
#include <limits>

#include "kernels/ops/tensor.h"
#include "service/base/status.h"

namespace expertd::service {
namespace {

// What the pitched copies of GPU runtimes take.
constexpr int64_t kMaxPitch = std::numeric_limits<int32_t>::max();

uint64_t Span(const ExpertdTensor& tensor) { return *ops::ByteSpan("", tensor); }

// Copies `rows` for each position in the dimensions from `dim` up to `end`.
absl::Status CopyEach(Stream& stream, const ExpertdTensor& to, const ExpertdTensor& from, int dim,
                      int end, ExpertdCopy rows) {
  if (dim == end) return stream.Copy(rows);
  for (int64_t i = 0; i < to.shape[dim]; ++i) {
    EXPERTD_RETURN_IF_ERROR(CopyEach(stream, to, from, dim + 1, end, rows));
    rows.to = static_cast<char*>(rows.to) + to.strides[dim] * ElementBytes(to.dtype);
    rows.from = static_cast<const char*>(rows.from) + from.strides[dim] * ElementBytes(to.dtype);
  }
  return absl::OkStatus();
}

}  // namespace

StagedLayout LayOutCopy(const ExpertdTensor& tensor) {
  StagedLayout layout = {tensor, Span(tensor)};
  layout.view.data = nullptr;
  const uint64_t dense = ops::ElementCount(tensor) * ElementBytes(tensor.dtype);
  if (layout.bytes <= dense) return layout;
  return {ops::DenseView(nullptr, tensor.dtype, ops::Shape(tensor)), dense};
}

absl::Status CopyTensor(Stream& stream, const ExpertdTensor& to, const ExpertdTensor& from) {
  if (std::equal(to.strides, to.strides + to.rank, from.strides)) {
    return stream.Copy(to.data, from.data, Span(to));
  }
  // A row is as many of the last dimensions as are dense on both sides.
  int outer = to.rank;
  int64_t row = 1;
  while (outer > 0 && to.strides[outer - 1] == row && from.strides[outer - 1] == row) {
    row *= to.shape[--outer];
  }
  // The longest of the others that can be a pitch goes in one copy; the rest are loops.
  const int64_t element = ElementBytes(to.dtype);
  ExpertdCopy rows = {.to = to.data, .from = from.data, .rows = 1};
  rows.row_bytes = rows.to_pitch = rows.from_pitch = row * element;
  ExpertdTensor loops = to;
  for (int dim = 0; dim < outer; ++dim) {
    const auto [least, most] = std::minmax(to.strides[dim], from.strides[dim]);
    if (least < row || most > kMaxPitch / element) continue;
    if (static_cast<uint64_t>(to.shape[dim]) <= rows.rows) continue;
    rows.rows = to.shape[dim];
    rows.to_pitch = to.strides[dim] * element;
    rows.from_pitch = from.strides[dim] * element;
    loops = to;
    loops.shape[dim] = 1;
  }
  return CopyEach(stream, loops, from, 0, outer, rows);
}

}  // namespace expertd::service
