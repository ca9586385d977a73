#include "client/cpp/cuda/capture.h"

#include "client/cpp/base/macros.h"

namespace expertd {
inline namespace api {

absl::StatusOr<std::optional<Capture>> CaptureOf(const CudaDriver& cuda, void* stream) {
  int state = 0;
  Capture capture = {};
  EXPERTD_CLIENT_TRY(
      cuda.Check(cuda.capture_info(stream, &state, &capture.id, &capture.graph, nullptr, nullptr),
                 "cuStreamGetCaptureInfo"));
  if (state == 0) return std::nullopt;
  if (state == CudaDriver::kCaptureActive) return capture;
  return absl::FailedPreconditionError("an earlier error has spoilt the stream's capture");
}

absl::StatusOr<std::weak_ptr<void>> FollowGraph(const CudaDriver& cuda, void* graph) {
  using Token = std::shared_ptr<void>;
  Token token = std::make_shared<char>();
  auto* const held = new Token(token);
  const auto destroy = [](void* owned) { delete static_cast<Token*>(owned); };
  void* object = nullptr;
  if (const int made = cuda.user_object_create(&object, held, destroy, 1, CudaDriver::kNoSync)) {
    destroy(held);
    return cuda.Check(made, "cuUserObjectCreate");
  }
  const int retained = cuda.graph_retain(graph, object, 1, 0);
  cuda.user_object_release(object, 1);
  EXPERTD_CLIENT_TRY(cuda.Check(retained, "cuGraphRetainUserObject"));
  return token;
}

}  // namespace api
}  // namespace expertd
