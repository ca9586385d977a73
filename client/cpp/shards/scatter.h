// Dealing tokens out to the shards that have their experts, and adding up what comes back.

#ifndef EXPERTD_CLIENT_CPP_SHARDS_SCATTER_H_
#define EXPERTD_CLIENT_CPP_SHARDS_SCATTER_H_

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/transport/buffer.h"
#include "expertd/info.h"
#include "expertd/tensor.h"

namespace expertd {
inline namespace api {

// Every tensor here is a matrix in host memory, whose shape and dtype have been checked.

// It also takes a vector, whose rows are its elements.
Tensor RowsOf(const Tensor& matrix, int64_t begin, int64_t count);

// Dense and uninitialised. Empty by default.
class Matrix {
 public:
  Matrix() = default;
  Matrix(DType dtype, int64_t rows, int64_t columns);
  // A copy of some rows.
  Matrix(const Tensor& from, std::span<const int64_t> rows);

  const Tensor& view() const { return view_; }

 private:
  Buffer bytes_;
  Tensor view_;
};

// Fails for an id that is neither an expert's nor -1.
absl::Status CheckIds(const char* name, const Tensor& ids, int64_t experts);

// For each shard, the rows of `ids` that name one of its experts, in order.
std::vector<std::vector<int64_t>> DealRows(const Tensor& ids, int64_t experts, int64_t shards);

// A term of the result: f32 values for some of its rows.
struct Term {
  std::vector<int64_t> rows;
  Matrix values;
};

// For `count` rows of `out` from `begin` on. Adds in f32, in the terms' order, and rounds once.
void Sum(std::span<const Term> terms, const Tensor& out, int64_t begin, int64_t count);

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_SHARDS_SCATTER_H_
