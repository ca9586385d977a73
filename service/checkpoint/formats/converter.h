// From tensors as a file stores them to tensors as a module takes them.

#ifndef EXPERTD_SERVICE_CHECKPOINT_FORMATS_CONVERTER_H_
#define EXPERTD_SERVICE_CHECKPOINT_FORMATS_CONVERTER_H_

#include <cstddef>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "kernels/abi/base/types.h"
#include "kernels/ops/tensor.h"

namespace expertd::service {

// Owns the copies that it makes.
class Converter {
 public:
  // `stored`, a float vector or matrix of any strides and alignment, as a dense and aligned
  // tensor of `dtype`, rounded to nearest. It is the same view if it is that already, or absent.
  ExpertdTensor As(const ExpertdTensor& stored, ExpertdDType dtype);

  // The same, but always a copy, which the caller may change. `stored` is present.
  ExpertdTensor Copy(const ExpertdTensor& stored, ExpertdDType dtype);

  // A matrix of any dtype, with dense rows. It is the same view if it has those already.
  ExpertdTensor DenseRows(const ExpertdTensor& stored);

  // Dense and uninitialised.
  ExpertdTensor Allocate(ExpertdDType dtype, ops::Dims shape);

  void Add(const absl::Status& status) { status_.Update(status); }
  // The first fault: one that was added, or a finite value that was too large for f16.
  const absl::Status& status() const { return status_; }

 private:
  std::vector<std::unique_ptr<std::byte[]>> copies_;
  absl::Status status_;
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_CHECKPOINT_FORMATS_CONVERTER_H_
