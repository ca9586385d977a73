#include "conformance/comparator.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "conformance/compare.h"
#include "kernels/abi/base/weight_formats.h"
#include "kernels/ops/status_record.h"
#include "kernels/reference/fused_moe.h"
#include "kernels/reference/indexer/indexer.h"
#include "kernels/reference/indexer/indexer_select.h"
#include "kernels/reference/moe_layer.h"
#include "kernels/reference/project.h"
#include "kernels/reference/route.h"
#include "kernels/reference/sort.h"

namespace expertd::conformance {
namespace {

std::vector<ExpertdExpertSource> Sources(const std::optional<Weights>& weights) {
  std::vector<ExpertdExpertSource> sources;
  if (!weights) return sources;
  for (int64_t e = 0; e < weights->spec.experts; ++e) sources.push_back(weights->Source(e));
  return sources;
}

// With 4-bit weights a row's whole sum stays in the FP8 tensor cores, which keep about 14 bits. So
// some values of h round the other way, and a large one moves its token by several percent. The
// limit for one token is then also that for a call of one, and falls until there are 16.
double QuantisingTolerance(const Problem& problem, ExpertdQuantising quantising, int64_t tokens) {
  if (quantising != EXPERTD_QUANTISES_TO_FP8 ||
      FormatTraitsOf(problem.routed->spec.format).bits != 4)
    return kQuantisingTolerance;
  const double judged = ops::ListTokens(problem.tokens, tokens).size();
  return kQuantisingTolerance * std::max(1.0, 4 / std::sqrt(judged));
}

void RunReference(const ops::Step& step, const Problem& problem,
                  ExpertdQuantising quantising = EXPERTD_QUANTISES_NOTHING) {
  std::visit(
      [&](const auto& args) {
        if constexpr (requires { args.segment; }) {
          ops::Reference(args.args, {args.spec, Sources(problem.routed), quantising},
                         problem.tokens);
        } else if constexpr (requires { args.scratch_budget; }) {
          ops::Reference(args, problem.tokens);
        } else {
          ops::Reference(args);
        }
      },
      step.arguments());
}

}  // namespace

absl::Status About(absl::string_view subject, const absl::Status& status) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(subject, ": ", status.message())};
}

absl::StatusOr<Comparator> Comparator::Create(Problem problem) {
  Comparator comparator(std::move(problem));
  comparator.problem_.host.set_layout(Layout::kDense);
  absl::Status status = comparator.problem_.layer ? comparator.SolveLayer() : absl::OkStatus();
  for (const ops::Step& step : comparator.problem_.steps) status.Update(comparator.SolveStep(step));
  if (!status.ok()) return About("the case is refused", status);

  std::string error;
  for (const Call& call : comparator.calls_) absl::StrAppend(&error, call.status.message());
  if (error == comparator.problem_.error) return comparator;
  return absl::InternalError(absl::StrCat(
      "the reference says \"", error, "\", but the case says \"", comparator.problem_.error, "\""));
}

Comparator::Output Comparator::Expect(absl::string_view name, ExpertdTensor& tensor, Rule rule) {
  const ExpertdTensor actual = tensor;
  const bool exact = rule == Rule::kExact || rule == Rule::kRoute || rule == Rule::kTwins;
  tensor = problem_.host.Blank(exact ? actual.dtype : EXPERTD_F32, ops::Shape(actual));
  return {name, actual, tensor, rule};
}

Comparator::Rule Comparator::RuleFor(ExpertdOp op, absl::string_view output) const {
  if (output == "out") return op == EXPERTD_OP_FUSED_MOE ? Rule::kExperts : Rule::kRoundedOnce;
  if (output == "topk_weights" || (output == "topk_ids" && !problem_.exact_picks)) {
    return Rule::kRoute;
  }
  if (output == "logits") return Rule::kScores;
  const bool chained = op == EXPERTD_OP_INDEXER_SELECT && !problem_.twins.empty();
  return chained && output == "indices" ? Rule::kTwins : Rule::kExact;
}

bool Comparator::IsOutput(const ExpertdTensor& tensor) const {
  return std::ranges::any_of(calls_, [&](const Call& call) {
    return std::ranges::any_of(
        call.outputs, [&](const Output& output) { return output.actual.data == tensor.data; });
  });
}

absl::Status Comparator::SolveStep(ops::Step step) {
  if (absl::Status status = ops::Check(step); !status.ok()) return status;
  Call& call = calls_.emplace_back();
  bool deferred = false;
  for (const ops::Operand& operand : step.operands()) {
    if (!operand.output) {
      deferred = deferred || IsOutput(*operand.tensor);
      continue;
    }
    const Output& output = call.outputs.emplace_back(
        Expect(operand.name, *operand.tensor, RuleFor(step.op(), operand.name)));
    if (operand.partial) Copy(output.expected, output.actual);
  }
  if (deferred) {
    call.deferred = step;
    return absl::OkStatus();
  }
  ExpertdStatusRecord record;
  ops::ResetStatus(record);
  step.set_status(&record);
  RunReference(step, problem_);
  call.status = ops::ToStatus(record, step);
  return absl::OkStatus();
}

absl::Status Comparator::SolveLayer() {
  const ops::Layer& layer = problem_.layer->layer;
  ops::MoeLayerArgs args = problem_.layer->args;
  if (absl::Status status = ops::Check(layer); !status.ok()) return status;
  if (absl::Status status = ops::Check(layer, args); !status.ok()) return status;
  std::vector<Output>& outputs = calls_.emplace_back().outputs;
  if (Present(args.topk_ids)) outputs.push_back(Expect("topk_ids", args.topk_ids, Rule::kExact));
  if (Present(args.topk_weights)) {
    outputs.push_back(Expect("topk_weights", args.topk_weights, Rule::kLayerWeights));
  }
  if (Present(args.out)) outputs.push_back(Expect("out", args.out, Rule::kExperts));
  ops::Reference({layer, Sources(problem_.routed), Sources(problem_.shared)}, args);
  return absl::OkStatus();
}

ExpertdTensor Comparator::SolveQuantised(size_t index, ops::Dims shape,
                                         ExpertdQuantising quantising) const {
  const auto [entry, is_new] = quantised_.try_emplace({index, quantising}, shape[0] * shape[1]);
  const ExpertdTensor out = ops::DenseView(entry->second.data(), EXPERTD_F32, shape);
  if (!is_new) return out;
  if (problem_.layer) {
    ops::MoeLayerArgs args = problem_.layer->args;
    args.out = out;
    args.topk_ids = args.topk_weights = {};
    ops::Reference(
        {problem_.layer->layer, Sources(problem_.routed), Sources(problem_.shared), quantising},
        args);
    return out;
  }
  ops::Step step = problem_.steps[index];
  for (const ops::Operand& operand : step.operands()) {
    if (operand.output) *operand.tensor = out;
  }
  ExpertdStatusRecord record;
  ops::ResetStatus(record);
  step.set_status(&record);
  RunReference(step, problem_, quantising);
  return out;
}

absl::Status Comparator::Try(const Attempt& attempt) const {
  absl::StatusOr<Outcome> first = attempt(0);
  if (!first.ok()) return first.status();
  for (size_t i = 0; i < calls_.size(); ++i) {
    const absl::Status status = CompareCall(i, *first);
    if (!status.ok()) return About(absl::StrCat("call ", i), status);
  }
  for (const Twins& twins : problem_.twins) {
    const absl::Status status = SameBits(problem_.memory.Rebase(twins.second, first->image.data()),
                                         problem_.memory.Rebase(twins.first, first->image.data()));
    if (!status.ok()) {
      return About(absl::StrCat("in a batch of ", twins.second.shape[0], ", rows change"), status);
    }
  }
  for (int run = 1; run < problem_.runs; ++run) {
    const absl::StatusOr<Outcome> again = attempt(run);
    if (!again.ok()) return again.status();
    if (again->statuses != first->statuses ||
        (problem_.error.empty() && again->image != first->image)) {
      return absl::InternalError(absl::StrCat("run ", run, " differs from the first"));
    }
  }
  return CompareRest(std::move(first->image));
}

absl::Status Comparator::CompareCall(size_t index, const Outcome& outcome) const {
  const Call& call = calls_[index];
  if (outcome.statuses[index] != call.status) {
    return absl::InternalError(absl::StrCat("the status is \"", outcome.statuses[index].ToString(),
                                            "\", not \"", call.status.ToString(), "\""));
  }
  // A failed call's outputs are unspecified, but a bad slot must spoil no other.
  if (!call.status.ok() &&
      (problem_.layer || problem_.steps[index].op() != EXPERTD_OP_INDEXER_K_QUANT_AND_CACHE)) {
    return absl::OkStatus();
  }
  if (std::optional<ops::Step> step = call.deferred) {
    for (const ops::Operand& operand : step->operands()) {
      *operand.tensor = problem_.memory.Rebase(*operand.tensor, outcome.image.data());
    }
    RunReference(*step, problem_);
  }
  for (const Output& output : call.outputs) {
    if (absl::Status status = CompareOutput(index, output, outcome); !status.ok()) {
      return About(output.name, status);
    }
  }
  if (problem_.layer || problem_.steps[index].op() != EXPERTD_OP_ROUTE) return absl::OkStatus();
  ExpertdRouteArgs actual = std::get<ExpertdRouteArgs>(problem_.steps[index].arguments());
  ExpertdRouteArgs expected = actual;
  actual.topk_weights = problem_.memory.Rebase(actual.topk_weights, outcome.image.data());
  actual.topk_ids = problem_.memory.Rebase(actual.topk_ids, outcome.image.data());
  expected.topk_weights = call.outputs[0].expected;
  expected.topk_ids = call.outputs[1].expected;
  return SameRouting(actual, expected);
}

absl::Status Comparator::CompareOutput(size_t index, const Output& output,
                                       const Outcome& outcome) const {
  const ExpertdTensor actual = problem_.memory.Rebase(output.actual, outcome.image.data());
  switch (output.rule) {
    case Rule::kExact:
      return SameBits(actual, output.expected);
    case Rule::kRoundedOnce:
      return RoundedOnce(actual, output.expected, problem_.tokens);
    case Rule::kExperts:
      if (outcome.quantising != EXPERTD_QUANTISES_NOTHING && !calls_[index].deferred) {
        return Near(actual, SolveQuantised(index, ops::Shape(actual), outcome.quantising),
                    QuantisingTolerance(problem_, outcome.quantising, actual.shape[0]),
                    problem_.tokens);
      }
      return Near(
          actual, output.expected,
          problem_.routed->spec.dtype == EXPERTD_F32 ? kF32ExpertsTolerance : kExpertsTolerance,
          problem_.tokens);
    case Rule::kLayerWeights:
      return Near(actual, output.expected, kRoutingTolerance, problem_.tokens);
    case Rule::kScores:
      return SameScores(actual, output.expected);
    case Rule::kRoute:
    case Rule::kTwins:
      break;
  }
  return absl::OkStatus();
}

// Puts the outputs' poison back, after which nothing may differ.
absl::Status Comparator::CompareRest(Image image) const {
  const Arena& memory = problem_.memory;
  std::string places;
  for (const Call& call : calls_) {
    for (const Output& output : call.outputs) {
      absl::StrAppend(&places, "; ", output.name, " starts at ", memory.Offset(output.actual));
      ForEachRow(output.actual, [&](const ExpertdTensor& row) {
        std::memcpy(image.data() + memory.Offset(row), row.data, RowBytes(row));
      });
    }
  }
  const uint64_t offset = memory.FirstDifference(image);
  if (offset == memory.bytes()) return absl::OkStatus();
  return absl::InternalError(
      absl::StrCat("byte ", offset, " is no output's, but was written", places));
}

}  // namespace expertd::conformance
