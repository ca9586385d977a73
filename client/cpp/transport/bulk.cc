#include "client/cpp/transport/bulk.h"

#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/proto_buffer_reader.h>

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/cpp/base/macros.h"
#include "client/cpp/transport/buffer.h"
#include "client/cpp/wire/host_tensor.h"
#include "common/bulk.h"

namespace expertd {
inline namespace api {
namespace {

using google::protobuf::io::CodedInputStream;

// The caller's memory cannot be lent to gRPC, which may still hold a piece after a timeout.
grpc::ByteBuffer Serialise(const Connection::Message& request, TensorFields inputs) {
  std::vector<grpc::Slice> pieces = {grpc::Slice(request.SerializeAsString())};
  for (const auto& [name, tensor, message] : inputs) {
    if (!IsInline(tensor)) continue;
    const int64_t bytes = *DenseBytes(name, tensor);
    pieces.emplace_back(
        v1::DataPrefix(request.GetDescriptor()->FindFieldByName(name)->number(), bytes));
    auto* const copy = new Buffer(NewBuffer(bytes));
    pieces.emplace_back(
        copy->get(), bytes, [](void* sent) { delete static_cast<Buffer*>(sent); }, copy);
    if (!IsDense(tensor)) {
      Pack(tensor, copy->get());
      continue;
    }
    v1::Copier copier(copy->get());
    copier.Append(tensor.data, bytes);
    copier.Run();
  }
  return {pieces.data(), pieces.size()};
}

bool ReadData(CodedInputStream& in, const TensorField& output) {
  const int64_t bytes = *DenseBytes(output.name, output.tensor);
  if (in.BytesUntilLimit() != bytes) return false;
  if (IsDense(output.tensor)) return v1::ReadField(in, output.tensor.data);
  std::string data;
  if (!in.ReadString(&data, static_cast<int>(bytes))) return false;
  Unpack(data.data(), output.tensor);
  return true;
}

bool Parse(grpc::ByteBuffer& reply, TensorFields outputs, Connection::Message& response) {
  grpc::ProtoBufferReader reader(&reply);
  CodedInputStream in(&reader);
  auto unwritten =
      std::ranges::count_if(outputs, [](const TensorField& each) { return IsInline(each.tensor); });
  const bool parsed = v1::ForEachField(in, [&](int number, int) {
    const auto* const field = response.GetDescriptor()->FindFieldByNumber(number);
    if (field == nullptr) return true;
    if (field->name() == "report")
      return response.GetReflection()->MutableMessage(&response, field)->MergeFromCodedStream(&in);
    const auto* const output = std::ranges::find_if(
        outputs, [&](const TensorField& each) { return field->name() == each.name; });
    if (output == outputs.end() || !IsInline(output->tensor)) return true;
    return v1::ForEachField(in, [&](int inner, int) {
      if (inner != v1::Tensor::kDataFieldNumber) return true;
      --unwritten;
      return ReadData(in, *output);
    });
  });
  return parsed && unwritten == 0;
}

}  // namespace

absl::Status CallInBulk(Connection& connection, const std::string& method,
                        const Connection::Message& request, const BulkTensors& tensors,
                        Connection::Message& response, absl::Duration timeout, Writes writes) {
  grpc::ByteBuffer reply;
  EXPERTD_CLIENT_TRY(
      connection.Call(method, Serialise(request, tensors.inputs), &reply, timeout, writes));
  if (Parse(reply, tensors.outputs, response)) return absl::OkStatus();
  return absl::InternalError(absl::StrCat("the reply to ", method, " does not have its outputs"));
}

}  // namespace api
}  // namespace expertd
