#include "client/cpp/shards/scatter.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "client/cpp/wire/host_tensor.h"
#include "kernels/abi/base/half.h"

namespace expertd {
inline namespace api {
namespace {

char* Element(const Tensor& matrix, int64_t row, int64_t column) {
  const Dims& strides = matrix.strides;
  const int64_t index =
      strides.empty() ? row * matrix.shape[1] + column : row * strides[0] + column * strides[1];
  return static_cast<char*>(matrix.data) + index * DTypeBytes(matrix.dtype);
}

template <typename T>
T Read(const char* unaligned) {
  T value;
  std::memcpy(&value, unaligned, sizeof value);
  return value;
}

int64_t IdAt(const Tensor& ids, int64_t row, int64_t slot) {
  const char* const at = Element(ids, row, slot);
  if (ids.dtype == DType::kI64) return Read<int64_t>(at);
  const int64_t id = Read<int32_t>(at);
  return ids.dtype == DType::kU32 && id != -1 ? Read<uint32_t>(at) : id;
}

}  // namespace

Tensor RowsOf(const Tensor& matrix, int64_t begin, int64_t count) {
  if (matrix.dtype == DType::kAbsent) return {};
  if (matrix.shape.size() == 1) {
    const int64_t step =
        (matrix.strides.empty() ? 1 : matrix.strides[0]) * DTypeBytes(matrix.dtype);
    return Tensor::Host(static_cast<char*>(matrix.data) + begin * step, matrix.dtype, {count},
                        matrix.strides);
  }
  return Tensor::Host(Element(matrix, begin, 0), matrix.dtype, {count, matrix.shape[1]},
                      matrix.strides);
}

Matrix::Matrix(DType dtype, int64_t rows, int64_t columns)
    : bytes_(NewBuffer(rows * columns * DTypeBytes(dtype))),
      view_(Tensor::Host(bytes_.get(), dtype, {rows, columns})) {}

Matrix::Matrix(const Tensor& from, std::span<const int64_t> rows)
    : Matrix(from.dtype, std::ssize(rows), from.shape[1]) {
  Tensor row = RowsOf(from, 0, 1);
  for (size_t i = 0; i < rows.size(); ++i) {
    row.data = Element(from, rows[i], 0);
    Pack(row, Element(view_, i, 0));
  }
}

absl::Status CheckIds(const char* name, const Tensor& ids, int64_t experts) {
  for (int64_t row = 0; row < ids.shape[0]; ++row) {
    for (int64_t slot = 0; slot < ids.shape[1]; ++slot) {
      const int64_t id = IdAt(ids, row, slot);
      if (id >= -1 && id < experts) continue;
      return absl::InvalidArgumentError(absl::StrCat(name, "[", row, ",", slot, "] is ", id,
                                                     ", but these weights have ", experts,
                                                     " experts"));
    }
  }
  return absl::OkStatus();
}

std::vector<std::vector<int64_t>> DealRows(const Tensor& ids, int64_t experts, int64_t shards) {
  std::vector<std::vector<int64_t>> rows(shards);
  for (int64_t row = 0; row < ids.shape[0]; ++row) {
    for (int64_t slot = 0; slot < ids.shape[1]; ++slot) {
      const int64_t id = IdAt(ids, row, slot);
      if (id < 0 || id >= experts) continue;
      std::vector<int64_t>& own = rows[((id + 1) * shards - 1) / experts];  // Inverts Shard::Begin.
      if (own.empty() || own.back() != row) own.push_back(row);
    }
  }
  return rows;
}

void Sum(std::span<const Term> terms, const Tensor& out, int64_t begin, int64_t count) {
  const int64_t width = out.shape[1];
  std::vector<float> sum(width);
  std::vector<uint16_t> rounded(width);
  std::vector<size_t> taken(terms.size());
  for (size_t t = 0; t < terms.size(); ++t)
    taken[t] = std::ranges::lower_bound(terms[t].rows, begin) - terms[t].rows.begin();
  Tensor to = RowsOf(out, 0, 1);
  for (int64_t row = begin; row < begin + count; ++row) {
    std::ranges::fill(sum, 0);
    for (size_t t = 0; t < terms.size(); ++t) {
      if (taken[t] == terms[t].rows.size() || terms[t].rows[taken[t]] != row) continue;
      const float* const values =
          static_cast<const float*>(terms[t].values.view().data) + taken[t]++ * width;
      for (int64_t i = 0; i < width; ++i) sum[i] += values[i];
    }
    if (out.dtype == DType::kBf16)
      std::ranges::transform(sum, rounded.begin(), [](float v) { return FloatToBf16(v); });
    if (out.dtype == DType::kF16) std::ranges::transform(sum, rounded.begin(), FloatToF16);
    const void* const result =
        out.dtype == DType::kF32 ? static_cast<void*>(sum.data()) : rounded.data();
    to.data = Element(out, row, 0);
    Unpack(static_cast<const char*>(result), to);
  }
}

}  // namespace api
}  // namespace expertd
