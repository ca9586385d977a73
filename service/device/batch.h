// Jobs that are launched together.

#ifndef EXPERTD_SERVICE_DEVICE_BATCH_H_
#define EXPERTD_SERVICE_DEVICE_BATCH_H_

#include <cstdint>
#include <span>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "service/device/device.h"
#include "service/device/id_sampler.h"
#include "service/device/job.h"

namespace expertd::service {

// Each job's copies and steps keep their order. Where several jobs have a FusedMoe on the same
// experts, one launch takes them as its segments, so that the weights are read once. That never
// changes a job's bits: see ExpertdKernel::merge_class.
class Batch {
 public:
  static constexpr uint64_t kSampleBytes = 1 << 20;

  // Asks for each job's ExpertSample.
  struct Sampling {
    char* memory = nullptr;  // kSampleBytes that are pinned, or null for no samples.
    double weight = 0;       // The batches that this one stands for.
  };

  // Takes 1 to EXPERTD_MAX_SEGMENTS jobs. An object is reused, to spare its allocations.
  void Reset(const Jobs& jobs);

  // Places the jobs in `workspace`, and chooses kernels. Returns the size that this takes; if the
  // workspace is smaller, lay out again in a larger one.
  absl::StatusOr<uint64_t> LayOut(const Device& device, const KernelChooser& choose,
                                  char* workspace);
  size_t record_count() const;
  // Gives each step one of so many records.
  void Attach(ExpertdStatusRecord* records);
  // Clears the records, and has a report to one of a job's set its gate's failure flag.
  void ResetRecords();
  static void ResetRecords(Job& job, std::span<ExpertdStatusRecord> records);

  // A job whose launch fails half way has still enqueued work on its memory, so the failure waits
  // for Complete. It does not stop the other jobs.
  void Launch(Stream& stream, Sampling sampling);
  // After Launch, for a stream that is capturing: the same work again. No job learns of a failure.
  absl::Status Repeat(Stream& stream);

  // Once the stream has passed the batch. Unless `device` is OK, it is every job's status.
  void Complete(const absl::Status& device, Clock::time_point began, Clock::time_point ended);

  const Jobs& jobs() const { return jobs_; }

 private:
  struct Action {
    enum class Kind { kCopyIn, kStep, kCopyOut };
    Kind kind;
    size_t index;         // Of the part or the step.
    bool routes = false;  // A Project that also runs the next step, as a Router.
  };

  // A job's share of the batch.
  struct Member {
    std::vector<ops::Step> steps;
    std::vector<Action> actions;
    size_t placed = 0;  // Actions that are in the program.
    std::vector<const ExpertdKernel*> kernels;
    ExpertdStatusRecord* records = nullptr;  // One for each step.
    absl::Status status;
    IdSampler sampler;
  };

  // One action, or the same FusedMoe of several members.
  struct Instruction {
    struct Share {
      size_t member;
      Action action;
    };
    absl::InlinedVector<Share, 1> shares;
    uint8_t merge_class = 0;                // Of several shares.
    const ExpertdKernel* kernel = nullptr;  // None for a copy, or a step without tokens.
  };

  // The FusedMoe that is the member's next action, or null.
  const ops::FusedMoeCall* NextExperts(const Member& member) const;
  void Expand(const Job& job, Member& member, ScratchCarver& carver);
  void JoinRouters(const KernelChooser& choose);
  void Interleave(const KernelChooser& choose);
  template <typename Use>
  auto WithArguments(const Instruction& instruction, Use use);
  absl::Status Run(Stream& stream, const Instruction& instruction);
  // The ids, if the step is a FusedMoe on the routed experts of the member's job.
  const ExpertdTensor* RoutedIds(size_t member, const ops::Step& step) const;
  void StartSampling(Sampling sampling);

  Jobs jobs_;
  std::vector<Member> members_;  // One for each job.
  std::vector<Instruction> program_;
  char* scratch_ = nullptr;
  double sample_weight_ = 0;
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_DEVICE_BATCH_H_
