#include "client/cpp/ops/op_call.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "client/cpp/base/macros.h"
#include "client/cpp/cuda/stream_channel.h"
#include "client/cpp/shards/shard_set.h"
#include "client/cpp/transport/doors.h"
#include "client/cpp/wire/host_tensor.h"
#include "common/bulk.h"

namespace expertd {
inline namespace api {
namespace {

// `way` has the directions of the copies.
absl::Status DescribeOrdered(TensorFields tensors, Carried way, OrderedCall& call) {
  for (const auto& [name, tensor, message] : tensors) {
    if (!IsInline(tensor)) {
      EXPERTD_CLIENT_TRY(Describe({{name, tensor, message}}));
      continue;
    }
    EXPERTD_CLIENT_ASSIGN(way.bytes, DenseBytesAnywhere(name, tensor));
    if (way.bytes > 0 && !(tensor.cuda && IsDense(tensor))) {
      return absl::InvalidArgumentError(
          absl::StrCat(name, tensor.cuda ? " has gaps" : " is in host memory",
                       ", but a stream-ordered call takes regions and dense CUDA memory"));
    }
    message->set_dtype(static_cast<v1::DType>(tensor.dtype));
    message->mutable_shape()->Add(tensor.shape.begin(), tensor.shape.end());
    if (way.bytes == 0) continue;
    way.place = message->mutable_region();
    way.data = tensor.data;
    call.carried.push_back(way);
  }
  return absl::OkStatus();
}

}  // namespace

OpCall::OpCall(const Client& client, const CallOptions& options)
    : client_(client),
      options_(options),
      request_(*google::protobuf::Arena::CreateMessage<v1::ExecuteRequest>(&arena_)) {}

absl::Status OpCall::CheckEarlierCalls() const {
  if (!client_.connection_ || options_.record != nullptr) return absl::OkStatus();
  return client_.connection_->stream_channels().CheckEarlierCalls();
}

bool OpCall::MayBeMapped() const {
  return options_.stream && client_.connection_ && !options_.report && options_.record == nullptr &&
         options_.door == Door::kAuto;
}

bool OpCall::MayBeUnary() const {
  Door door = options_.door;
  if (door == Door::kAuto && client_.shard_set_) door = client_.shard_set_->options().door;
  if (door == Door::kAuto && client_.connection_) door = client_.connection_->options().door;
  return options_.record == nullptr && (door == Door::kAuto || door == Door::kUnary);
}

Client::Result OpCall::Enqueue(CudaStream stream, const OpTensors& tensors) {
  EXPERTD_CLIENT_TRY(client_.CheckSingle("a stream-ordered call"));
  if (!client_.connection_) return ClosedError();
  if (options_.report || options_.record != nullptr ||
      (options_.door != Door::kAuto && options_.door != Door::kRing)) {
    return absl::InvalidArgumentError(
        "a stream-ordered call has no report, is not recorded, and takes no door but the ring");
  }
  OrderedCall call = {request_, stream, options_.timeout, tensors.outputs, {}, &client_};
  EXPERTD_CLIENT_TRY(DescribeOrdered(tensors.inputs, {.in = true}, call));
  EXPERTD_CLIENT_TRY(
      DescribeOrdered(tensors.outputs, {.in = tensors.written_in_part, .out = true}, call));
  EXPERTD_CLIENT_TRY(client_.connection_->stream_channels().Enqueue(call));
  return CallReport();
}

Client::Result OpCall::EncodeAndSend(const OpTensors& tensors) {
  const TensorFields inputs = tensors.inputs, outputs = tensors.outputs;
  EXPERTD_CLIENT_TRY(Describe(outputs));
  EXPERTD_CLIENT_TRY(Describe(inputs));
  Sending sending = {.door = options_.door, .inline_output_bytes = InlineBytes(outputs)};
  const BulkTensors bulk = {inputs, outputs};
  if (std::max(InlineBytes(inputs), sending.inline_output_bytes) >= v1::kBulkBytes &&
      MayBeUnary()) {
    sending.door = Door::kUnary;
    sending.bulk = &bulk;
  } else {
    AddData(inputs);
  }
  if (options_.record != nullptr) {
    options_.record->ops_.push_back(op().SerializeAsString());
    for (const auto& [name, tensor, message] : outputs) {
      if (tensor.region) options_.record->outputs_.emplace_back(name, tensor);
    }
    return CallReport();
  }
  v1::ExecuteResponse response;
  Door door = Door::kAuto;
  const auto send = [&](const Client& one, Timeout timeout) -> absl::Status {
    sending.timeout = timeout;
    EXPERTD_CLIENT_ASSIGN(door, Send(one.connection_.get(), request_, response, sending));
    return absl::OkStatus();
  };
  ShardSet* const shard_set = client_.shard_set_.get();
  EXPERTD_CLIENT_TRY(
      shard_set == nullptr
          ? send(client_, options_.timeout)
          : shard_set->On(ShardSet::kAnyShard, shard_set->Deadline(options_.timeout), send));
  if (sending.inline_output_bytes == 0 && !options_.report) return CallReport();

  const OpReply reply = tensors.find_reply(response.op());
  for (size_t i = 0; i < outputs.size() && sending.bulk == nullptr; ++i) {
    EXPERTD_CLIENT_TRY(DecodeOutput(*reply.outputs[i], outputs[i]));
  }
  if (!options_.report) return CallReport();
  CallReport report = Decode(*reply.report);
  report.door = door;
  return report;
}

}  // namespace api
}  // namespace expertd
