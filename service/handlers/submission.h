// The way of a call, whichever door it came by:
// decode, check, bind tensors, stage, run on the device, complete.

#ifndef EXPERTD_SERVICE_HANDLERS_SUBMISSION_H_
#define EXPERTD_SERVICE_HANDLERS_SUBMISSION_H_

#include <memory>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "service/base/status.h"
#include "service/handlers/handlers.h"
#include "service/scheduler/job.h"

namespace expertd::service {

// A door, as a call sees it. It keeps the lease and the messages alive until the reply.
class Caller {
 public:
  // Just before the call's first write. False if the client has given up; otherwise a client that
  // gives up from now on is told to await the reply. It may be asked again.
  virtual bool Begin() { return true; }
  // Exactly once for each Start, from any thread.
  virtual void Reply(const absl::Status& status) = 0;
  // Before the call joins that device's queue.
  virtual void NoteDevice(const Device& /*device*/) {}
  virtual CompletionFlag* CompletionFlagFor(const Device& /*device*/) { return nullptr; }

 protected:
  ~Caller() = default;
};

// One op, or a plan's. It holds their regions and weights from Add or Hold until LetGo or the
// reply.
class Submission final : public Job, public std::enable_shared_from_this<Submission> {
 public:
  Submission(Daemon& daemon, const Lease& lease) : daemon_(daemon), lease_(lease) {}

  // Appends an op. After a failure, the submission is of no use.
  template <typename Request, typename Response>
  absl::Status Add(const Request& request, Response& response) {
    if (op_ == nullptr) CountAs(Request::descriptor()->name());
    Call& call = *calls_.emplace_back(std::make_unique<Call>(daemon_, lease_));
    EXPERTD_RETURN_IF_ERROR(Decode(request, response, call));
    if (request.options().report()) report_ = response.mutable_report();
    return Bind(call, request.options());
  }
  absl::Status Add(const v1::OpRequest& request, v1::OpResponse& response);

  // Before the first op.
  void MakePlan() { is_plan_ = true; }

  // Its name in the metrics: by default its first op's.
  void CountAs(absl::string_view name) { op_ = &daemon_.metrics.Of(name); }
  Metrics::Op* op() const { return op_; }

  // Whether a call that succeeds leaves anything in its response.
  bool has_response() const { return has_response_; }
  // Of its inline outputs.
  uint64_t reply_bytes() const { return reply_bytes_; }

  // Of the latest op. If all pass, the submission can be started again after its reply and a Hold.
  absl::Status CheckReusable() const;
  absl::Status Hold();
  void LetGo();

  // Never blocks for long, and replies sooner or later.
  void Start(Caller& caller);

 private:
  absl::Status Bind(Call& call, const v1::CallOptions& options);
  void PrepareAndSubmit();
  void Submit();
  void Finish(const absl::Status& status);

  const JobCost& cost() const override { return cost_; }
  absl::Span<const Part* const> parts() const override { return parts_; }
  absl::Status CheckWanted() const override;
  void Complete(const Outcome& outcome) override;
  CompletionFlag* completion_flag() override {
    if (calls_.front()->tensors().SlowToWriteBack()) return nullptr;
    return caller_->CompletionFlagFor(queue_->device());
  }

  Daemon& daemon_;
  const Lease& lease_;
  absl::InlinedVector<std::unique_ptr<Call>, 1> calls_;
  absl::InlinedVector<const Part*, 1> parts_;
  Metrics::Op* op_ = nullptr;
  v1::CallReport* report_ = nullptr;
  bool is_plan_ = false;
  bool has_response_ = false;
  uint64_t reply_bytes_ = 0;
  JobCost cost_;
  DeviceQueue* queue_ = nullptr;  // Set once it is prepared.
  Caller* caller_ = nullptr;
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_HANDLERS_SUBMISSION_H_
