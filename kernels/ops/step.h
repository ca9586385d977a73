// One op with its arguments, as a value that can be queued and copied.

#ifndef EXPERTD_KERNELS_OPS_STEP_H_
#define EXPERTD_KERNELS_OPS_STEP_H_

#include <cstdint>
#include <string>
#include <type_traits>
#include <variant>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "kernels/abi/module.h"
#include "kernels/ops/experts.h"

namespace expertd::ops {

// FusedMoe on one segment. `args` always points at this object's own `segment`.
class FusedMoeCall {
 public:
  // Sets the experts and segments of `options`.
  FusedMoeCall(const StoredExperts& experts, const ExpertdFusedMoeArgs& options,
               const ExpertdMoeSegment& tokens);
  FusedMoeCall(const FusedMoeCall& other);
  FusedMoeCall& operator=(const FusedMoeCall& other);

  // It must then be launched in rounds: see kernels/layer/cached_call.h.
  bool cached() const { return Present(args.images); }

  ExpertdExpertsSpec spec;
  Rounding rounding;
  ExpertdFusedMoeArgs args;
  ExpertdMoeSegment segment;

 private:
  const ExpertdMoeSegment* const segments_[1] = {&segment};
};

// What a step holds for a kernel that takes `Args`.
template <typename Args>
using Held = std::conditional_t<std::is_same_v<Args, ExpertdFusedMoeArgs>, FusedMoeCall, Args>;

// Each op has these, in the source of its family, such as sort.cc. Neither reads a data pointer.
//   Check       Whether a kernel may be given the arguments.
//   IndexLimit  Only if they have a status record: the limit that a bad index in `tensor` broke, as
//               the end of a sentence, such as "num_experts is 8".
#define EXPERTD_DECLARE(enumerator, Name, name)              \
  absl::Status Check(const Held<Expertd##Name##Args>& args); \
  std::string IndexLimit(const Held<Expertd##Name##Args>& args, ExpertdIndexTensor tensor);
EXPERTD_OPS(EXPERTD_DECLARE)
#undef EXPERTD_DECLARE

// A tensor among an op's arguments.
struct Operand {
  absl::string_view name;
  ExpertdTensor* tensor;  // Points into the arguments.
  bool output = false;
  // A call without tokens launches nothing. Its outputs that still have elements
  // are dense, and the caller fills them with this byte.
  uint8_t empty_fill = 0;
  // An output that is written only in part. The rest keeps what it held, and is never filled.
  bool partial = false;
};

using Operands = absl::InlinedVector<Operand, 11>;

class Step {
  template <typename Ignored, typename... Args>
  using OneOf = std::variant<Held<Args>...>;

 public:
  // Its index is the ExpertdOp.
#define EXPERTD_ALTERNATIVE(enumerator, Name, name) , Expertd##Name##Args
  using Arguments = OneOf<void EXPERTD_OPS(EXPERTD_ALTERNATIVE)>;
#undef EXPERTD_ALTERNATIVE

  explicit Step(const Arguments& arguments) : arguments_(arguments) {}

  ExpertdOp op() const { return static_cast<ExpertdOp>(arguments_.index()); }
  const Arguments& arguments() const { return arguments_; }

  // Null unless it runs experts.
  const FusedMoeCall* experts() const { return std::get_if<FusedMoeCall>(&arguments_); }
  bool cached() const { return experts() != nullptr && experts()->cached(); }
  Rounding rounding() const { return experts() == nullptr ? Rounding{} : experts()->rounding; }

  // What a kernel takes. Valid until the step moves.
  const void* args() const;

  // Of a step that has passed its check. An empty one must not reach a kernel.
  int64_t tokens() const;
  bool empty() const { return tokens() == 0; }
  // An estimate, from the shapes alone.
  double multiply_adds() const;

  // Those that are present.
  Operands operands();

  // Does nothing for an op that reads no index.
  void set_status(ExpertdStatusRecord* status);

 private:
  Arguments arguments_;
};

absl::Status Check(const Step& step);

// The most keys that one of the step's queries may score or rank; 0 if it has no queries. The true
// lengths lie in tensors, which the client may still change.
int64_t KeysPerQuery(const Step& step);

absl::string_view OpName(ExpertdOp op);  // "FusedMoe"

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_OPS_STEP_H_
