// A mapped call's tensors, as the views that kernels take.

#ifndef EXPERTD_CLIENT_CPP_MAPPED_OPERANDS_H_
#define EXPERTD_CLIENT_CPP_MAPPED_OPERANDS_H_

#include <cstdint>
#include <map>
#include <memory>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/types/span.h"
#include "common/op_fields.h"
#include "expertd/ops.h"
#include "kernels/abi/base/types.h"

namespace expertd {
inline namespace api {

// A region that is mapped on one of this process's GPUs.
struct GpuRegion {
  int ordinal;
  char* data;
  uint64_t bytes;
  std::shared_ptr<const void> mapping;
};
using GpuRegions = std::map<uint64_t, GpuRegion>;  // By id.

class Operands {
 public:
  struct Operand {
    const char* name;
    ExpertdTensor* view;  // In the arguments that Bind has filled.
    uint64_t bytes;       // From its first element to the end of its last.
    bool output;
    bool overwritten = false;  // An input that an output overlaps.
  };

  explicit Operands(int ordinal) : ordinal_(ordinal) {}

  // Sets the views in `bound` to the tensors in `args` that the op's entry in the table lists.
  // FAILED_PRECONDITION, with the reason, unless kernels on the GPU can use each where it is.
  template <typename Op>
  absl::Status Bind(const auto& args, const GpuRegions& regions, auto& bound) {
    absl::Status status;
    const auto add = [&](auto field, bool output) {
      if (status.ok())
        status = Add({field.kName, field.InClient(args), field.InKernel(bound), output}, regions);
    };
    ForEach(typename Op::Inputs(), [&](auto field) { add(field, /*output=*/false); });
    ForEach(typename Op::Outputs(), [&](auto field) { add(field, /*output=*/true); });
    return status.ok() ? FindOverlaps() : status;
  }

  // Before Bind. The indexer's cache is written in place, and may have gaps between its blocks.
  absl::Status BindCache(const Tensor& blocks, const GpuRegions& regions, ExpertdTensor& view) {
    return Add({"cache", blocks, view, /*output=*/true, /*strided=*/true}, regions);
  }

  // Those that have elements.
  absl::Span<const Operand> all() const { return operands_; }
  // Of the regions that they lie in.
  absl::Span<const std::shared_ptr<const void>> mappings() const { return mappings_; }

 private:
  struct Field {
    const char* name;
    const Tensor& tensor;
    ExpertdTensor& view;
    bool output;
    bool strided = false;  // It need not be dense, even outside a region.
  };

  absl::Status Add(const Field& field, const GpuRegions& regions);
  absl::Status FindOverlaps();

  const int ordinal_;
  absl::InlinedVector<Operand, 8> operands_;
  absl::InlinedVector<std::shared_ptr<const void>, 2> mappings_;
};

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_MAPPED_OPERANDS_H_
