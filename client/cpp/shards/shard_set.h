// The daemons that hold the shards of some models: finding them, and choosing a replica for each
// call.

#ifndef EXPERTD_CLIENT_CPP_SHARDS_SHARD_SET_H_
#define EXPERTD_CLIENT_CPP_SHARDS_SHARD_SET_H_

#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "client/cpp/base/fork.h"
#include "client/cpp/shards/thread_pool.h"
#include "expertd/client.h"

namespace expertd {
inline namespace api {

struct Target;

// A thread looks for new and restarted daemons, so that calls never wait for one that is away while
// another can stand in. Thread-safe.
class ShardSet {
 public:
  static constexpr int64_t kAnyShard = -1;

  // Fails unless the daemons that answer agree on a model, and hold all of it.
  static absl::StatusOr<std::shared_ptr<ShardSet>> Open(const ClientOptions& options,
                                                        std::vector<std::string> addresses);
  ~ShardSet() { Close(); }

  void Close();

  // Runs `call`, with the time that is left, on the shard's least busy replica, and on the next for
  // as long as the one that it ran on is lost. Replicas that hold `model`, if given, come first.
  absl::Status On(int64_t shard, absl::Time deadline,
                  absl::FunctionRef<absl::Status(const Client&, Timeout)> call,
                  const ModelInfo* model = nullptr);
  absl::Time Deadline(Timeout timeout) const;
  absl::Status CheckHealth(Timeout timeout);

  ThreadPool& pool() { return pool_; }
  const ClientOptions& options() const { return options_; }
  int64_t shards() const { return shards_; }
  // The whole models that every daemon had, as of opening. Names and devices are the first
  // daemon's.
  const std::vector<ModelInfo>& models() const { return models_; }
  const DeviceList& devices() const { return devices_; }

 private:
  struct Replica {
    Client client;
    Shard shard;
    std::vector<ModelInfo> models;  // As it last said. Guarded by mutex_ once it is in `replicas_`.
    int64_t calls = 0;              // In flight.
    uint64_t last_use = 0;          // The value of `uses_` at its last call.
  };
  using Replicas = std::vector<std::shared_ptr<Replica>>;

  ShardSet(ClientOptions options, std::vector<std::string> addresses);

  absl::Status Start();
  // Connects to the daemons that it is not connected to, and calls `found` from any thread.
  void Search(absl::FunctionRef<void(size_t order, std::shared_ptr<Replica>)> found);
  // Asks the daemon, and drops the replica if that has gone, hangs, or now holds something else.
  bool Keep(const std::shared_ptr<Replica>& replica);
  absl::StatusOr<std::shared_ptr<Replica>> Join(const Target& target) const;
  // That it has a like share of at least one of the models.
  absl::Status CheckAgrees(const Replica& replica) const;
  void Watch();

  // These need the lock. Pick returns null if the shard has no replica.
  std::shared_ptr<Replica> Pick(int64_t shard, const ModelInfo* model);
  void NoteFault(const absl::Status& fault);
  absl::Status Missing(absl::StatusCode code) const;

  const ProcessMark owner_;
  const ClientOptions options_;
  const std::vector<std::string> addresses_;
  std::string first_address_;
  int64_t shards_ = 0;
  std::vector<ModelInfo> models_;
  DeviceList devices_;
  ThreadPool pool_;

  std::mutex mutex_;  // Guards the rest.
  std::condition_variable changed_;
  Replicas replicas_;
  std::vector<std::string> faults_;  // Since the latest search began.
  absl::Status own_fault_;           // A fault in an address or the options.
  uint64_t uses_ = 0;
  uint64_t searches_begun_ = 0;
  uint64_t searches_ended_ = 0;
  bool search_wanted_ = false;
  bool closed_ = false;
  std::jthread watcher_;
};

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_SHARDS_SHARD_SET_H_
