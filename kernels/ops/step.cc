#include "kernels/ops/step.h"

#include "common/op_table.h"
#include "kernels/abi/base/support.h"
#include "kernels/ops/tensor.h"

namespace expertd::ops {
namespace {

// The op's entry in the table.
#define EXPERTD_ENTRY(enumerator, Name, name) \
  op_table::Name EntryOf(const Held<Expertd##Name##Args>&) { return {}; }
EXPERTD_OPS(EXPERTD_ENTRY)
#undef EXPERTD_ENTRY

// The struct that has the op's tensors and its status record.
auto& TensorsOf(auto& args) {
  if constexpr (requires { args.segment; }) {
    return args.segment;
  } else {
    return args;
  }
}

template <typename Op>
Operands List(Op, auto& args) {
  Operands present;
  const auto add = [&](const Operand& operand) {
    if (Present(*operand.tensor)) present.push_back(operand);
  };
  const auto add_input = [&](auto field) { add({field.kName, &field.InKernel(args)}); };
  ForEach(typename Op::Inputs(), add_input);
  ForEach(typename Op::InternalInputs(), add_input);
  if constexpr (Op::kCache != op_table::Cache::kNone) {
    constexpr bool kStored = Op::kCache == op_table::Cache::kStoresKeys;
    add({.name = "cache", .tensor = &args.cache.blocks, .output = kStored, .partial = kStored});
  }
  ForEach(typename Op::Outputs(), [&](auto field) {
    add({.name = field.kName,
         .tensor = &field.InKernel(args),
         .output = true,
         .empty_fill = field.kEmptyFill,
         .partial = field.HowWritten(args) == op_table::Written::kInPart});
  });
  return present;
}

}  // namespace

FusedMoeCall::FusedMoeCall(const StoredExperts& experts, const ExpertdFusedMoeArgs& options,
                           const ExpertdMoeSegment& tokens)
    : spec(experts.spec), rounding(experts.rounding), args(options), segment(tokens) {
  args.experts = experts.handle;
  args.segments = segments_;
  args.segment_count = 1;
  if (experts.cached) args.images = DenseView(nullptr, EXPERTD_I32, {spec.experts});
}

FusedMoeCall::FusedMoeCall(const FusedMoeCall& other)
    : FusedMoeCall({.handle = other.args.experts, .spec = other.spec, .rounding = other.rounding},
                   other.args, other.segment) {}

FusedMoeCall& FusedMoeCall::operator=(const FusedMoeCall& other) {
  if (this == &other) return *this;
  spec = other.spec;
  rounding = other.rounding;
  args = other.args;
  args.segments = segments_;
  segment = other.segment;
  return *this;
}

const void* Step::args() const {
  if (experts() != nullptr) return &experts()->args;
  return std::visit([](const auto& args) -> const void* { return &args; }, arguments_);
}

int64_t Step::tokens() const {
  return std::visit(
      [](const auto& args) {
        return decltype(EntryOf(args))::TokenRows::InKernel(TensorsOf(args)).shape[0];
      },
      arguments_);
}

double Step::multiply_adds() const {
  const auto for_each_token = [this](const auto& args) -> double {
    if constexpr (requires { args.q; }) {
      const ExpertdTensor& q = args.q;
      return static_cast<double>(KeysPerQuery(*this)) * q.shape[q.rank - 2] * q.shape[q.rank - 1];
    } else {
      return decltype(EntryOf(args))::MultiplyAdds(args);
    }
  };
  return tokens() * std::visit(for_each_token, arguments_);
}

Operands Step::operands() {
  return std::visit([](auto& args) { return List(EntryOf(args), TensorsOf(args)); }, arguments_);
}

void Step::set_status(ExpertdStatusRecord* status) {
  std::visit(
      [status](auto& args) {
        if constexpr (requires { TensorsOf(args).status; }) TensorsOf(args).status = status;
      },
      arguments_);
}

absl::Status Check(const Step& step) {
  return std::visit([](const auto& args) { return Check(args); }, step.arguments());
}

absl::string_view OpName(ExpertdOp op) {
#define EXPERTD_NAME(enumerator, Name, name) #Name,
  static constexpr absl::string_view kNames[] = {EXPERTD_OPS(EXPERTD_NAME)};
#undef EXPERTD_NAME
  return kNames[op];
}

}  // namespace expertd::ops
