// Large inline tensors, sent from the buffers that they lie in.
//
// Protobuf merges a field that comes twice. So a message can be serialised without its tensors'
// data, which follow as pieces of their own, and any parser sees the same message.

#ifndef EXPERTD_COMMON_BULK_H_
#define EXPERTD_COMMON_BULK_H_

#include <google/protobuf/io/coded_stream.h>
#include <sys/mman.h>

#include <cstdint>
#include <memory>
#include <string>

#include "common/copier.h"
#include "expertd/v1/tensor.pb.h"

namespace expertd::v1 {

// A smaller tensor is copied into its message, which costs less than sending a piece.
inline constexpr int64_t kBulkBytes = 512 << 10;

constexpr uint32_t BytesTag(int field) { return field << 3 | 2; }

// The tags and lengths that make the next `bytes` the `data` of the Tensor in `field`.
inline std::string DataPrefix(int field, uint32_t bytes) {
  using Out = google::protobuf::io::CodedOutputStream;
  const uint32_t tensor_bytes = 1 + Out::VarintSize32(bytes) + bytes;
  uint8_t prefix[20], *end = prefix;
  for (const uint32_t number :
       {BytesTag(field), tensor_bytes, BytesTag(Tensor::kDataFieldNumber), bytes}) {
    end = Out::WriteVarint32ToArray(number, end);
  }
  return {prefix, end};
}

// Calls `read` with the number and the tag's position of each field that has a length, while `in`
// is limited to that field. False if `read` is, or if the bytes are no message.
template <typename Read>
bool ForEachField(google::protobuf::io::CodedInputStream& in, const Read& read) {
  while (true) {
    const int start = in.CurrentPosition();
    const uint32_t tag = in.ReadTag();
    if (tag == 0) return true;
    uint64_t varint = 0;
    int length = 0;
    switch (tag & 7) {
      case 0:
        if (!in.ReadVarint64(&varint)) return false;
        break;
      case 1:
      case 5:
        if (!in.Skip((tag & 7) == 1 ? 8 : 4)) return false;
        break;
      case 2: {
        if (!in.ReadVarintSizeAsInt(&length)) return false;
        const auto outer = in.PushLimit(length);
        if (in.BytesUntilLimit() != length) return false;
        if (!read(static_cast<int>(tag >> 3), start) || !in.Skip(in.BytesUntilLimit()))
          return false;
        in.PopLimit(outer);
        break;
      }
      default:
        return false;
    }
  }
}

// Copies the bytes up to `in`'s current limit. The stream under `in` must keep its buffers, as a
// ByteBuffer's does.
inline bool ReadField(google::protobuf::io::CodedInputStream& in, void* to) {
  Copier copier(to);
  const void* piece = nullptr;
  for (int bytes = 0; in.BytesUntilLimit() > 0; in.Skip(bytes)) {
    if (!in.GetDirectBufferPointer(&piece, &bytes)) return false;
    copier.Append(piece, bytes);
  }
  copier.Run();
  return true;
}

// For a buffer that is about to be filled. Faulting in small pages takes longer than the copy.
inline void AskForHugePages(void* data, size_t bytes) {
  constexpr size_t kHugePage = 2 << 20;
  if (std::align(kHugePage, kHugePage, data, bytes) != nullptr)
    madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
}

}  // namespace expertd::v1

#endif  // EXPERTD_COMMON_BULK_H_
