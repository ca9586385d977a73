#include "service/transport/grpc/methods.h"

#include <grpcpp/support/proto_buffer_reader.h>

#include <vector>

#include "absl/strings/str_cat.h"
#include "common/bulk.h"
#include "expertd/v1/service.grpc.pb.h"
#include "service/base/spare_buffers.h"
#include "service/base/status.h"
#include "service/handlers/inline_memory.h"
#include "service/handlers/precheck.h"

namespace expertd::service {
namespace {

namespace pb = google::protobuf;

using Data = std::unique_ptr<std::string>;

bool IsTensor(const pb::FieldDescriptor* field) {
  return field != nullptr && !field->is_repeated() &&
         field->message_type() == v1::Tensor::descriptor();
}

v1::Tensor& TensorIn(pb::Message& message, const pb::FieldDescriptor* field) {
  return static_cast<v1::Tensor&>(*message.GetReflection()->MutableMessage(&message, field));
}

void TakeEachData(pb::Message& message, absl::FunctionRef<void(int field, Data)> take) {
  std::vector<const pb::FieldDescriptor*> fields;
  message.GetReflection()->ListFields(message, &fields);
  for (const pb::FieldDescriptor* field : fields) {
    if (!IsTensor(field)) continue;
    v1::Tensor& tensor = TensorIn(message, field);
    if (tensor.has_data()) take(field->number(), Data(tensor.release_data()));
  }
}

// Copies large tensors' data itself, and has Protobuf merge all that lies between them, in order.
class BulkParser {
 public:
  BulkParser(grpc::ByteBuffer& bytes, uint64_t owner)
      : length_(static_cast<int>(bytes.Length())), owner_(owner), ahead_(bytes), behind_(bytes) {}

  bool Parse(pb::Message& request) {
    pb::io::CodedInputStream& in = ahead_.in;
    in.PushLimit(length_);
    const auto read = [&](int number, int start) {
      if (in.BytesUntilLimit() < v1::kBulkBytes) return true;
      const pb::FieldDescriptor* const field = request.GetDescriptor()->FindFieldByNumber(number);
      if (!IsTensor(field)) return true;
      return MergeUpTo(start, request) && CatchUp() &&
             ParseTensor(field->name(), TensorIn(request, field));
    };
    return v1::ForEachField(in, read) && MergeUpTo(length_, request);
  }

  // Why a request that may be well formed was not parsed.
  const absl::Status& refusal() const { return refusal_; }

 private:
  struct Cursor {
    explicit Cursor(grpc::ByteBuffer& bytes) : reader(&bytes) {}

    grpc::ProtoBufferReader reader;
    pb::io::CodedInputStream in{&reader};
  };

  bool ParseTensor(absl::string_view name, v1::Tensor& tensor) {
    pb::io::CodedInputStream& in = ahead_.in;
    const int end = in.CurrentPosition() + in.BytesUntilLimit();
    const auto read = [&](int number, int start) {
      const int bytes = in.BytesUntilLimit();
      if (number != v1::Tensor::kDataFieldNumber || bytes < v1::kBulkBytes) return true;
      if (!MergeUpTo(start, tensor)) return false;
      absl::StatusOr<Data> data = NewUnsetInlineBuffer(name, bytes, owner_);
      refusal_ = data.status();
      if (!data.ok() || !v1::ReadField(in, (*data)->data())) return false;
      tensor.set_allocated_data(data->release());
      return CatchUp();
    };
    return v1::ForEachField(in, read) && MergeUpTo(end, tensor);
  }

  bool MergeUpTo(int position, pb::Message& message) {
    pb::io::CodedInputStream& in = behind_.in;
    if (position == in.CurrentPosition()) return true;
    const auto outer = in.PushLimit(position - in.CurrentPosition());
    const bool merged = message.MergeFromCodedStream(&in) && in.ConsumedEntireMessage();
    in.PopLimit(outer);
    return merged;
  }

  bool CatchUp() {
    return behind_.in.Skip(ahead_.in.CurrentPosition() - behind_.in.CurrentPosition());
  }

  const int length_;
  const uint64_t owner_;
  Cursor ahead_;   // Looks for large tensors.
  Cursor behind_;  // Protobuf's.
  absl::Status refusal_;
};

void RecycleLent(void* lent) {
  const std::unique_ptr<SpareBuffer> buffer(static_cast<SpareBuffer*>(lent));
  RecycleInlineBuffer(std::move(buffer->bytes), buffer->owner);
}

}  // namespace

int MethodIndex(const google::protobuf::Descriptor& request) {
  static const auto* const service =
      request.file()->pool()->FindServiceByName(v1::Expertd::service_full_name());
  int index = 0;
  while (service->method(index)->input_type() != &request) ++index;
  return index;
}

absl::Status ParseRequest(grpc::ByteBuffer& bytes, pb::Message& request, uint64_t owner) {
  const int length = static_cast<int>(bytes.Length());
  bool parsed = bytes.Valid();
  if (length > kMaxRequestFields) {
    grpc::ProtoBufferReader reader(&bytes);
    EXPERTD_ASSIGN_OR_RETURN(parsed, PrecheckRequest(reader, length, *request.GetDescriptor()));
  }
  if (parsed && length >= v1::kBulkBytes) {
    BulkParser parser(bytes, owner);
    parsed = parser.Parse(request);
    EXPERTD_RETURN_IF_ERROR(parser.refusal());
  } else if (parsed) {
    grpc::ProtoBufferReader reader(&bytes);
    parsed = request.MergeFromBoundedZeroCopyStream(&reader, length);
  }
  bytes.Clear();
  if (parsed) return absl::OkStatus();
  // The code is the one that gRPC gives this fault.
  return absl::InternalError(
      absl::StrCat("the request is not a ", request.GetDescriptor()->name()));
}

void RecycleRequest(pb::Message& request, uint64_t owner) {
  TakeEachData(request, [&](int, Data data) { RecycleInlineBuffer(std::move(data), owner); });
}

grpc::ByteBuffer SerialiseReply(pb::Message& response, uint64_t owner) {
  std::vector<grpc::Slice> pieces(1);
  if (response.ByteSizeLong() >= v1::kBulkBytes) {
    TakeEachData(response, [&](int field, Data data) {
      pieces.emplace_back(v1::DataPrefix(field, data->size()));
      auto* const lent = new SpareBuffer{std::move(data), owner};
      pieces.emplace_back(lent->bytes->data(), lent->bytes->size(), RecycleLent, lent);
    });
  }
  pieces[0] = grpc::Slice(response.ByteSizeLong());
  response.SerializeWithCachedSizesToArray(const_cast<uint8_t*>(pieces[0].begin()));
  return {pieces.data(), pieces.size()};
}

}  // namespace expertd::service
