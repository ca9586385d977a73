// Whether a back end solved a problem.

#ifndef EXPERTD_CONFORMANCE_COMPARATOR_H_
#define EXPERTD_CONFORMANCE_COMPARATOR_H_

#include <functional>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "conformance/problem.h"

namespace expertd::conformance {

struct Outcome {
  Image image;                         // The problem's memory afterwards.
  std::vector<absl::Status> statuses;  // One for each step, or one for the layer.
  // What the kernel that ran the routed experts says of itself.
  ExpertdQuantising quantising = EXPERTD_QUANTISES_NOTHING;
};

// Runs the problem on a fresh image. `run` counts from 0.
using Attempt = std::function<absl::StatusOr<Outcome>(int run)>;

// Puts `subject` before the message of an error.
absl::Status About(absl::string_view subject, const absl::Status& status);

class Comparator {
 public:
  // Checks the problem's arguments and computes the references, in its `host` arena.
  static absl::StatusOr<Comparator> Create(Problem problem);

  const Problem& problem() const { return problem_; }

  // The first fault: a wrong status or output, a byte written that is no output's, or
  // runs that differ.
  absl::Status Try(const Attempt& attempt) const;

 private:
  enum class Rule {
    kExact,
    kRoundedOnce,  // An f32 sum, rounded to the output's dtype.
    kExperts,
    kLayerWeights,
    kRoute,  // Ids and weights are judged together.
    kScores,
    kTwins,  // By the problem's twins alone.
  };

  struct Output {
    absl::string_view name;
    ExpertdTensor actual;    // In the problem's memory.
    ExpertdTensor expected;  // Floats are f32.
    Rule rule;
  };

  struct Call {
    absl::Status status;
    std::vector<Output> outputs;
    // If it reads an earlier output: the reference's step, to run on what the back end wrote.
    std::optional<ops::Step> deferred;
  };

  explicit Comparator(Problem problem) : problem_(std::move(problem)) {}

  // Points `tensor` at a place for the reference to write.
  Output Expect(absl::string_view name, ExpertdTensor& tensor, Rule rule);
  Rule RuleFor(ExpertdOp op, absl::string_view output) const;
  bool IsOutput(const ExpertdTensor& tensor) const;
  absl::Status SolveStep(ops::Step step);
  absl::Status SolveLayer();
  // A call's `out` if its experts quantise activations. Few kernels do, so it is computed on
  // demand.
  ExpertdTensor SolveQuantised(size_t index, ops::Dims shape, ExpertdQuantising quantising) const;

  absl::Status CompareCall(size_t index, const Outcome& outcome) const;
  absl::Status CompareOutput(size_t index, const Output& output, const Outcome& outcome) const;
  absl::Status CompareRest(Image image) const;

  Problem problem_;
  std::vector<Call> calls_;
  mutable std::map<std::pair<size_t, ExpertdQuantising>, std::vector<float>> quantised_;
};

}  // namespace expertd::conformance

#endif  // EXPERTD_CONFORMANCE_COMPARATOR_H_
