// One call of an op, from its request to its report.

#ifndef EXPERTD_CLIENT_CPP_OPS_OP_CALL_H_
#define EXPERTD_CLIENT_CPP_OPS_OP_CALL_H_

#include <google/protobuf/arena.h>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "client/cpp/wire/wire.h"
#include "expertd/client.h"
#include "expertd/v1/execute.pb.h"

namespace expertd {
inline namespace api {

// The parts of an op's response. They point into it.
struct OpReply {
  const v1::CallReport* report;
  absl::InlinedVector<const v1::Tensor*, 4> outputs;
};

// What a call must know of its op, besides the request.
struct OpTensors {
  TensorFields inputs;
  TensorFields outputs;
  bool written_in_part;  // What the op does not write of its outputs must be kept.
  absl::FunctionRef<OpReply(const v1::OpResponse&)> find_reply;
};

// The messages of a call on regions lie on the stack.
class OpCall {
 public:
  OpCall(const Client& client, const CallOptions& options);

  v1::OpRequest& op() { return *request_.mutable_op(); }

  // `request` is the one in op(), with all but its options and its tensors' descriptions.
  template <typename Request>
  Client::Result Run(Request& request, const OpTensors& tensors) {
    if (options_.report) request.mutable_options()->set_report(true);
    if (!options_.device.empty()) request.mutable_options()->set_device(options_.device);
    if (!options_.merge) request.mutable_options()->set_no_merge(true);
    if (absl::Status earlier = CheckEarlierCalls(); !earlier.ok()) return earlier;
    if (options_.stream) return Enqueue(*options_.stream, tensors);
    return EncodeAndSend(tensors);
  }

  absl::Status CheckEarlierCalls() const;
  // Whether it is stream-ordered, and asks for nothing that only the daemon can do.
  bool MayBeMapped() const;

 private:
  bool MayBeUnary() const;
  Client::Result EncodeAndSend(const OpTensors& tensors);
  Client::Result Enqueue(CudaStream stream, const OpTensors& tensors);

  const Client& client_;
  const CallOptions& options_;
  alignas(8) char block_[4096];
  google::protobuf::Arena arena_{block_, sizeof block_};
  v1::ExecuteRequest& request_;
};

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_OPS_OP_CALL_H_
