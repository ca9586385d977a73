#include "service/handlers/daemon.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace expertd::service {

absl::Status Daemon::CheckServing() const {
  return stopping ? absl::UnavailableError("the daemon is stopping") : absl::OkStatus();
}

absl::Status Daemon::CheckMessageSize(uint64_t bytes) const {
  if (bytes <= max_request_bytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat("the request has ", bytes,
                                                   " bytes, but may have ", max_request_bytes,
                                                   " (--max_request_mib)"));
}

absl::Status Daemon::CheckTokens(int64_t tokens) const {
  if (max_call_tokens == 0 || tokens <= max_call_tokens) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat(
      "the call has ", tokens, " tokens, but may have ", max_call_tokens, " (--max_call_tokens)"));
}

absl::Status Daemon::CheckScores(uint64_t scores) const {
  if (max_call_scores == 0 || scores <= max_call_scores) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat("the call has ", scores,
                                                   " scores (queries x keys), but may have ",
                                                   max_call_scores, " (--max_call_scores)"));
}

absl::StatusOr<Device*> Daemon::FindDevice(absl::string_view name) const {
  for (const std::unique_ptr<Device>& device : devices) {
    if (name.empty() || name == device->name()) return device.get();
  }
  const auto format = [](std::string* text, const auto& device) { *text += device->name(); };
  return absl::NotFoundError(absl::StrCat("there is no device ", Quoted(name), ": the daemon has ",
                                          absl::StrJoin(devices, ", ", format)));
}

DeviceQueue& Daemon::QueueOf(const Device& device) const {
  return **std::ranges::find_if(queues,
                                [&](const auto& queue) { return &queue->device() == &device; });
}

}  // namespace expertd::service
