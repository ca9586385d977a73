#include "service/transport/grpc/inflate.h"

#define ZLIB_CONST
#include <zlib.h>

#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "service/base/host_memory.h"
#include "service/base/status.h"

namespace expertd::service {
namespace {

constexpr size_t kPieceBytes = 64 << 10;
// The host is asked for room each time that the contents have grown by so much.
constexpr size_t kAskRoomEveryBytes = 16 << 20;

// ByteBuffer has no accessor for it, but asserts that it is just a pointer to the C struct.
bool IsCompressed(const grpc::ByteBuffer& bytes) {
  const auto* const raw = *reinterpret_cast<const grpc_byte_buffer* const*>(&bytes);
  return raw != nullptr && raw->data.raw.compression != GRPC_COMPRESS_NONE && bytes.Length() > 0;
}

}  // namespace

void LeaveRequestsCompressed(grpc::ServerBuilder& builder) {
  builder.AddChannelArgument(GRPC_ARG_ENABLE_PER_MESSAGE_DECOMPRESSION, 0);
}

absl::Status Inflate(grpc::ByteBuffer& request, uint64_t most_bytes) {
  if (!IsCompressed(request)) return absl::OkStatus();
  std::vector<grpc::Slice> input, output;
  request.Dump(&input);
  request.Clear();

  z_stream stream = {};
  // Adding 32 accepts both gzip's header and zlib's, which is gRPC's "deflate".
  int result = inflateInit2(&stream, MAX_WBITS + 32);
  const absl::Cleanup end = [&stream] { inflateEnd(&stream); };
  for (auto next = input.begin(); result == Z_OK;) {
    for (; stream.avail_in == 0 && next != input.end(); ++next) {
      stream.next_in = next->begin();
      stream.avail_in = next->size();
    }
    if (stream.avail_out == 0) {
      if (stream.total_out > 0 && stream.total_out % kAskRoomEveryBytes == 0) {
        EXPERTD_RETURN_IF_ERROR(
            TakeHostMemory("inflating the request", kAskRoomEveryBytes, absl::OkStatus));
      }
      stream.next_out = const_cast<uint8_t*>(output.emplace_back(kPieceBytes).begin());
      stream.avail_out = kPieceBytes;
    }
    result = inflate(&stream, Z_NO_FLUSH);
    if (stream.total_out > most_bytes) {
      return absl::ResourceExhaustedError(
          absl::StrCat("the compressed request inflates to more than the ", most_bytes,
                       " bytes that it may have"));
    }
  }
  if (result != Z_STREAM_END) {
    // The code is the one that gRPC gives this fault.
    return absl::InternalError(absl::StrCat("the compressed request cannot be inflated: ",
                                            stream.msg == nullptr ? "it ends early" : stream.msg));
  }
  output.back() = output.back().sub(0, kPieceBytes - stream.avail_out);
  grpc::ByteBuffer(output.data(), output.size()).Swap(&request);
  return absl::OkStatus();
}

}  // namespace expertd::service
