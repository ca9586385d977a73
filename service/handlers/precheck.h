// A look at a request's bytes before Protobuf parses them. A field of two bytes can take a hundred
// once it is parsed, so the size of a request does not bound its memory. Its number of fields does.

#ifndef EXPERTD_SERVICE_HANDLERS_PRECHECK_H_
#define EXPERTD_SERVICE_HANDLERS_PRECHECK_H_

#include <google/protobuf/descriptor.h>
#include <google/protobuf/io/zero_copy_stream.h>

#include "absl/status/statusor.h"

namespace expertd::service {

// At any depth, unknown ones too. Each byte of a packed list counts as one. So a request of no more
// bytes than this, as every plan is, needs no look.
inline constexpr int kMaxRequestFields = 64 << 10;

// Refuses a request with too many fields, and is false for one that it finds to be no message.
// `stream` has `bytes` bytes. Strings and tensors' data are skipped unread.
absl::StatusOr<bool> PrecheckRequest(google::protobuf::io::ZeroCopyInputStream& stream, int bytes,
                                     const google::protobuf::Descriptor& type);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_HANDLERS_PRECHECK_H_
