// Reads NumPy's .npy files.

#ifndef EXPERTD_CLIENT_CLI_NPY_H_
#define EXPERTD_CLIENT_CLI_NPY_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "expertd/tensor.h"

namespace expertd::cli {

// Row-major and in this machine's byte order, however it was saved. Every float is
// converted to f32, and every integer to i64.
struct NpyArray {
  DType dtype = DType::kAbsent;  // kF32, kI64 or kBool
  Dims shape;
  std::vector<char> data;
  std::string saved_dtype;  // In NumPy's words, such as "float64".
};

// Reads formats 1.0 to 3.0 from a pipe, or from a file that does not change meanwhile. An error
// names the path.
absl::StatusOr<NpyArray> ReadNpy(const std::string& path);

}  // namespace expertd::cli

#endif  // EXPERTD_CLIENT_CLI_NPY_H_
