// Several ops that are checked once, and launched in one call.

#ifndef EXPERTD_PLAN_H_
#define EXPERTD_PLAN_H_

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "expertd/info.h"
#include "expertd/ops.h"

namespace expertd {
inline namespace api {

class Connection;

// As the first dimension of a recorded tensor: the token count of each launch.
inline constexpr int64_t kTokens = -1;

// The ops that were called with it as CallOptions::record. Their tensors lie in regions.
class Recording {
 private:
  friend class Client;
  friend class OpCall;

  std::vector<std::string> ops_;
  std::vector<std::pair<const char*, Tensor>> outputs_;  // With their names.
};

// Made by Client::CreatePlan. It does not keep its regions and experts alive.
class Plan {
 public:
  Plan() = default;
  Plan(Plan&& other) noexcept = default;
  Plan& operator=(Plan&& other) noexcept;
  ~Plan();

  // Thread-safe. It blocks until all the ops are done, and fails as the first that failed.
  absl::Status Launch(int64_t tokens, Timeout timeout = {}, Door door = Door::kAuto) const;
  // The same as a stream-ordered call: see CallOptions::stream.
  absl::Status Enqueue(int64_t tokens, CudaStream stream, Timeout timeout = {}) const;

  // What the destructor does, with the daemon's answer.
  absl::Status Release();

 private:
  friend class Client;

  std::shared_ptr<Connection> connection_;
  uint64_t handle_ = 0;
  int64_t max_tokens_ = 0;
  std::vector<std::pair<const char*, Tensor>> outputs_;
};

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_PLAN_H_
