// A list of ops that is checked when it is made, and launched with a token count.

#ifndef EXPERTD_SERVICE_HANDLERS_PLAN_H_
#define EXPERTD_SERVICE_HANDLERS_PLAN_H_

#include <cstdint>
#include <deque>

#include "absl/status/status.h"
#include "expertd/v1/execute.pb.h"
#include "service/handlers/submission.h"

namespace expertd::service {

// It names regions, weights and models, but does not keep them alive.
class Plan {
 public:
  struct Op {
    v1::OpRequest request;
    v1::OpResponse response;
  };

  // Parsed, unknown fields could take many times the request's size.
  explicit Plan(v1::CreatePlanRequest request) : request_(std::move(request)) {
    request_.DiscardUnknownFields();
  }

  // Adds the ops to `submission`, which borrows from `ops`.
  absl::Status Expand(int64_t tokens, std::deque<Op>& ops, Submission& submission) const;

 private:
  v1::CreatePlanRequest request_;
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_HANDLERS_PLAN_H_
