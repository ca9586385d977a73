// Withdrawing a gRPC call. A client that cancels one hears no more of it, and so cannot know when
// it has stopped writing. A client that has named the call can ask.

#ifndef EXPERTD_SERVICE_TRANSPORT_GRPC_WITHDRAWABLE_H_
#define EXPERTD_SERVICE_TRANSPORT_GRPC_WITHDRAWABLE_H_

#include <grpcpp/server_context.h>

#include <atomic>
#include <map>
#include <mutex>
#include <optional>
#include <string_view>
#include <utility>

#include "expertd/v1/execute.pb.h"

namespace expertd::service {

// Part of a unary call or an Execute stream. It decides between a launch and a withdrawal,
// whichever comes first. Thread-safe.
class Withdrawable {
 public:
  Withdrawable() = default;
  ~Withdrawable() {
    if (!entry_) return;
    const std::lock_guard lock(Named().mutex);
    Named().calls.erase(*entry_);
  }

  // Lists the call if it has "expertd-call" metadata. The context must outlive this object.
  void Register(const grpc::ServerContext& context) {
    const std::string_view lease = Metadata(context, "expertd-lease");
    const std::string_view name = Metadata(context, "expertd-call");
    // Without a lease a call has no regions, and any client could withdraw it.
    if (lease.empty() || name.empty()) return;
    const std::lock_guard lock(Named().mutex);
    entry_ = Named().calls.emplace(std::pair(lease, name), this);
  }

  // False if the call has been withdrawn. Otherwise it is running until End.
  bool Begin() {
    // It is running already if its batch is being launched again, one call at a time.
    int state = 0;
    return state_.compare_exchange_strong(state, kRunning) || state == kRunning;
  }
  void End() { state_ &= ~kRunning; }

  // `asker` gives the lease, which may have ended.
  static v1::WithdrawResponse Withdraw(const grpc::ServerContext& asker, std::string_view name) {
    v1::WithdrawResponse response;
    const std::lock_guard lock(Named().mutex);
    const auto [first, last] = Named().calls.equal_range({Metadata(asker, "expertd-lease"), name});
    response.set_found(first != last);
    for (auto call = first; call != last; ++call) {
      if (call->second->MarkWithdrawn()) response.set_running(true);
    }
    return response;
  }

  // Says whether any named call is still running.
  static bool WithdrawAll() {
    bool running = false;
    const std::lock_guard lock(Named().mutex);
    for (const auto& [key, call] : Named().calls) running |= call->MarkWithdrawn();
    return running;
  }

 private:
  static constexpr int kRunning = 1, kWithdrawn = 2;

  // By lease id and name, which lie in each call's metadata.
  using Calls = std::multimap<std::pair<std::string_view, std::string_view>, Withdrawable*>;

  struct Registry {
    std::mutex mutex;
    Calls calls;
  };

  static Registry& Named() {
    static auto* const registry = new Registry;
    return *registry;
  }

  // Empty if the call has none.
  static std::string_view Metadata(const grpc::ServerContext& context, const char* key) {
    const auto entry = context.client_metadata().find(key);
    if (entry == context.client_metadata().end()) return {};
    return {entry->second.data(), entry->second.size()};
  }

  // Says whether it is running.
  bool MarkWithdrawn() { return (state_.fetch_or(kWithdrawn) & kRunning) != 0; }

  std::optional<Calls::iterator> entry_;
  std::atomic<int> state_ = 0;
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_TRANSPORT_GRPC_WITHDRAWABLE_H_
