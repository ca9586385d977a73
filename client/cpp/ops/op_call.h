// One call of an op, from its request to its report.

#ifndef EXPERTD_CLIENT_CPP_OPS_OP_CALL_H_
#define EXPERTD_CLIENT_CPP_OPS_OP_CALL_H_

#include <google/protobuf/arena.h>

#include "client/cpp/ops/wire.h"
#include "expertd/client.h"
#include "expertd/v1/execute.pb.h"

namespace expertd {
inline namespace api {

// The messages of a call on regions lie on the stack.
class OpCall {
 public:
  OpCall(const Client& client, const CallOptions& options);

  v1::OpRequest& op() { return *request_.mutable_op(); }

  // `request` is the one in op(), with all but its tensors and its options.
  template <typename Request>
  Client::Result Run(Request& request, TensorFields inputs, TensorFields outputs) {
    if (options_.report) request.mutable_options()->set_report(true);
    if (!options_.device.empty()) request.mutable_options()->set_device(options_.device);
    if (!options_.merge) request.mutable_options()->set_no_merge(true);
    if (absl::Status earlier = CheckEarlierCalls(); !earlier.ok()) return earlier;
    if (options_.stream) return Enqueue(*options_.stream, request, inputs, outputs);
    return EncodeAndSend(request, inputs, outputs);
  }

 private:
  absl::Status CheckEarlierCalls() const;
  bool MayBeUnary() const;
  Client::Result EncodeAndSend(google::protobuf::Message& request, TensorFields inputs,
                               TensorFields outputs);
  Client::Result Enqueue(CudaStream stream, google::protobuf::Message& request, TensorFields inputs,
                         TensorFields outputs);

  const Client& client_;
  const CallOptions& options_;
  alignas(8) char block_[4096];
  google::protobuf::Arena arena_{block_, sizeof block_};
  v1::ExecuteRequest& request_;
};

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_OPS_OP_CALL_H_
