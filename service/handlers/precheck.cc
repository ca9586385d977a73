#include "service/handlers/precheck.h"

#include <google/protobuf/io/coded_stream.h>

#include <cstdint>

#include "absl/strings/str_cat.h"

namespace expertd::service {
namespace {

namespace pb = google::protobuf;

class FieldCounter {
 public:
  FieldCounter(pb::io::ZeroCopyInputStream& stream, int bytes) : in_(&stream) {
    in_.PushLimit(bytes);
  }

  // Up to the limit. No request's type contains itself, which bounds the recursion.
  bool Message(const pb::Descriptor& type) {
    int groups = 0;  // Those that are open. All that is in one is unknown.
    while (in_.BytesUntilLimit() > 0) {
      const uint32_t tag = in_.ReadTag();
      const pb::FieldDescriptor* const field =
          groups == 0 ? type.FindFieldByNumber(static_cast<int>(tag >> 3)) : nullptr;
      if (tag == 0 || !Count(1, type, field) || !Value(tag, field, groups)) return false;
    }
    return true;
  }

  const absl::Status& refusal() const { return refusal_; }

 private:
  enum WireType { kVarint, kFixed64, kDelimited, kGroupStart, kGroupEnd, kFixed32 };

  bool Value(uint32_t tag, const pb::FieldDescriptor* field, int& groups) {
    uint64_t varint = 0;
    switch (tag & 7) {
      case kVarint:
        return in_.ReadVarint64(&varint);
      case kFixed64:
        return in_.Skip(8);
      case kFixed32:
        return in_.Skip(4);
      case kDelimited:
        return Delimited(field);
      case kGroupStart:
        ++groups;
        return true;
      case kGroupEnd:
        return groups-- > 0;
      default:
        return false;
    }
  }

  bool Delimited(const pb::FieldDescriptor* field) {
    int bytes = 0;
    if (!in_.ReadVarintSizeAsInt(&bytes) || bytes > in_.BytesUntilLimit()) return false;
    if (field == nullptr) return in_.Skip(bytes);
    if (field->is_packable() && !Count(bytes, *field->containing_type(), field)) return false;
    if (field->message_type() == nullptr) return in_.Skip(bytes);
    const auto outer = in_.PushLimit(bytes);
    const bool passed = Message(*field->message_type());
    in_.PopLimit(outer);
    return passed;
  }

  bool Count(int fields, const pb::Descriptor& type, const pb::FieldDescriptor* field) {
    fields_ += fields;
    if (fields_ <= kMaxRequestFields) return true;
    refusal_ = absl::InvalidArgumentError(
        absl::StrCat("the request may have ", kMaxRequestFields,
                     " fields and list elements, but passes that in ", type.name(), "'s ",
                     field == nullptr ? "unknown fields" : field->name()));
    return false;
  }

  pb::io::CodedInputStream in_;
  int64_t fields_ = 0;
  absl::Status refusal_;
};

}  // namespace

absl::StatusOr<bool> PrecheckRequest(pb::io::ZeroCopyInputStream& stream, int bytes,
                                     const pb::Descriptor& type) {
  FieldCounter counter(stream, bytes);
  const bool passed = counter.Message(type);
  if (!counter.refusal().ok()) return counter.refusal();
  return passed;
}

}  // namespace expertd::service
