// Jobs that are launched together.

#ifndef EXPERTD_SERVICE_ENGINE_BATCH_H_
#define EXPERTD_SERVICE_ENGINE_BATCH_H_

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "service/base/host_memory.h"
#include "service/device/device.h"
#include "service/engine/id_sampler.h"
#include "service/engine/stage.h"
#include "service/engine/workspace.h"
#include "service/scheduler/job.h"

namespace expertd::service {

// Each job's stages keep their order. Where several jobs run the same experts, one
// launch takes them as its segments, so that the weights are read once. That never changes a job's
// bits: see ExpertdKernel::merge_class. Their routers share a launch too.
//
// An object is reused, to spare its allocations: Reset, LayOut, Launch and Complete, in that order.
class Batch {
 public:
  explicit Batch(Device& device) : device_(device) {}

  // Once, before anything else: takes the pinned memory that the device reports to.
  absl::Status Pin();

  // Takes 1 to EXPERTD_MAX_SEGMENTS jobs.
  void Reset(const Jobs& jobs);

  // Places the jobs in `workspace`, and chooses kernels. Returns the size that this takes; if the
  // workspace is smaller, lay out again in a larger one.
  absl::StatusOr<uint64_t> LayOut(char* workspace);
  // After the last LayOut: takes what the stages need of other GPUs. Errors are Workspace::Fit's.
  absl::Status FitPeers(Workspaces& workspaces);

  // Enqueues the stages. With a `sample_weight`, the number of batches that this one stands for,
  // each job gets an ExpertSample.
  //
  // A job whose launch fails half way has still enqueued work on its memory, so the failure waits
  // for Complete. It does not stop the other jobs.
  //
  // `pause` is optional. It is called before each stage, and a failure is that stage's.
  void Launch(Stream& stream, double sample_weight,
              const std::function<absl::Status()>& pause = {});
  // After Launch, for a stream that is capturing: the same work again. No job learns of a failure.
  absl::Status Repeat(Stream& stream);
  // Before such a graph, of a lone job with so many stages, is launched in place of Launch.
  void ResetRecords(size_t stages);

  // Whether the other GPUs that the batch used still work. If one has failed, the batch's own
  // stream may have gone on without its results.
  absl::Status CheckPeers();

  // Once the streams have passed the batch. Unless `failure` is OK, it is every job's status.
  void Complete(const absl::Status& failure, Clock::time_point began, Clock::time_point ended);

  const Jobs& jobs() const { return jobs_; }
  size_t stage_count() const;
  // A pinned word, for a signal to set when the batch is done.
  uint32_t* done() const { return &pinned_->done; }

 private:
  static constexpr size_t kMaxStages = 1600;

  struct Pinned {
    ExpertdStatusRecord records[kMaxStages];
    ExpertdStatusRecord unread;
    alignas(64) uint32_t done;
    alignas(64) char samples[1 << 20];
  };

  struct Peer {
    Stream stream;
    bool used = false;  // By this batch.
    char* memory = nullptr;
  };

  // A job's share of the batch.
  struct Member {
    Stages stages;
    size_t placed = 0;  // Stages that are in the program.
    std::vector<const char*> kernels;
    ExpertdStatusRecord* records = nullptr;  // One for each stage.
    absl::Status status;
    IdSampler sampler;
  };

  // One stage, or several members' stages that run the same experts or routers.
  struct Instruction {
    struct Share {
      size_t member;
      size_t stage;
    };
    absl::InlinedVector<Share, 1> shares;
    bool routes = false;                    // A Project that also runs the next stage, as a Router.
    uint8_t merge_class = 0;                // Of several shares.
    const ExpertdKernel* kernel = nullptr;  // None for a copy, or a step without tokens.
  };

  Stage& StageOf(const Instruction::Share& share) {
    return members_[share.member].stages[share.stage];
  }
  void Expand(const Job& job, Member& member, BumpAllocator& allocator);
  // The member's next stage if it runs experts on some tokens, or else null.
  static const ops::Step* NextExperts(const Member& member);
  // The Router kernel that runs the member's next two stages, or null.
  const ExpertdKernel* NextRouter(const Member& member);
  uint8_t MergeClass(size_t member, const ops::Step& step);
  void PlaceUpToExperts();
  void Interleave();
  template <typename Use>
  auto WithArguments(const Instruction& instruction, Use use);
  absl::Status Enqueue(Stream& stream, const Instruction& instruction,
                       const std::function<absl::Status()>& pause = {});
  // The ids, if the stage runs the routed experts of the member's job.
  const ExpertdTensor* RoutedIds(size_t member, const Stage& stage) const;
  void StartSampling();

  Device& device_;
  HostPages pages_;
  Pinning pinning_;
  Pinned* pinned_ = nullptr;
  Jobs jobs_;
  std::vector<Member> members_;  // One for each job.
  std::vector<Instruction> program_;
  std::map<Device*, Peer> peers_;  // Of this batch and of earlier ones.
  char* scratch_ = nullptr;
  double sample_weight_ = 0;
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_ENGINE_BATCH_H_
