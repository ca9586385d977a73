#include "client/cpp/transport/ping_answerer.h"

#include <grpcpp/completion_queue.h>

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <stop_token>

#include "common/start_thread.h"

namespace expertd {
inline namespace api {
namespace {

constexpr std::chrono::milliseconds kPeriod{500};
// A poll handles one event, of any connection in the process.
constexpr int kPollsAtOnce = 4;

// It never waits in gRPC, where it would become the poller and cost each reply a further wake-up.
void AnswerPings(const std::stop_token& stop) {
  grpc::CompletionQueue queue;
  void* tag = nullptr;
  bool ok = false;
  std::mutex mutex;
  std::condition_variable_any stopped;
  std::unique_lock lock(mutex);
  while (!stopped.wait_for(lock, stop, kPeriod, [&] { return stop.stop_requested(); })) {
    for (int i = 0; i < kPollsAtOnce; ++i) {
      queue.AsyncNext(&tag, &ok, gpr_time_0(GPR_CLOCK_MONOTONIC));
    }
  }
  queue.Shutdown();
  while (queue.Next(&tag, &ok)) continue;
}

}  // namespace

absl::StatusOr<std::jthread> StartPingAnswerer() {
  return StartThread("answering the daemon's pings", AnswerPings);
}

}  // namespace api
}  // namespace expertd
