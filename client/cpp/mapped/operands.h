// A mapped call's tensors, as the views that kernels take.

#ifndef EXPERTD_CLIENT_CPP_MAPPED_OPERANDS_H_
#define EXPERTD_CLIENT_CPP_MAPPED_OPERANDS_H_

#include <cstdint>
#include <map>
#include <memory>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/types/span.h"
#include "expertd/ops.h"
#include "kernels/layer/moe_layer.h"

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

  // FAILED_PRECONDITION, with the reason, unless kernels on the GPU can use each tensor where it
  // is.
  absl::Status Bind(const MoeLayerArgs& args, const GpuRegions& regions, ops::MoeLayerArgs& bound);
  absl::Status Bind(const FusedMoeArgs& args, const GpuRegions& regions, ExpertdMoeSegment& bound);

  // Those that have elements.
  absl::Span<const Operand> all() const { return operands_; }
  // Of the regions that they lie in.
  absl::Span<const std::shared_ptr<const void>> mappings() const { return mappings_; }

 private:
  struct Field {
    const char* name;
    const Tensor& tensor;
    ExpertdTensor& view;
    bool output = false;
  };

  absl::Status Add(const Field& field, const GpuRegions& regions);
  absl::Status AddAll(std::initializer_list<Field> fields, const GpuRegions& regions);

  const int ordinal_;
  absl::InlinedVector<Operand, 8> operands_;
  absl::InlinedVector<std::shared_ptr<const void>, 2> mappings_;
};

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_MAPPED_OPERANDS_H_
