// A connection to expertd. docs/cpp.md has an example.

#ifndef EXPERTD_CLIENT_H_
#define EXPERTD_CLIENT_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "expertd/indexer.h"
#include "expertd/info.h"
#include "expertd/ops.h"
#include "expertd/plan.h"
#include "expertd/region.h"
#include "expertd/tensor.h"

namespace expertd {
inline namespace api {

// $EXPERTD_ADDRESS, else unix:$XDG_RUNTIME_DIR/expertd/expertd.sock, else
// unix:/run/expertd/expertd.sock.
std::string DefaultAddress();

// Paths of PEM files, for TCP. Each defaults to its variable: $EXPERTD_TLS_CA, $EXPERTD_TLS_CERT
// and $EXPERTD_TLS_KEY.
struct TlsOptions {
  std::string ca;    // Who signed the daemon's certificate. Without it there is no TLS.
  std::string cert;  // This client's, if the daemon asks for one.
  std::string key;
  std::string server_name;  // That the certificate must have; by default the address's host.
};

// Who launches the kernels of a stream-ordered FusedMoe or MoeLayer on a model's layer. Results do
// not depend on it. docs/graphs.md has the rules.
enum class LaunchMode {
  kAuto,    // Mapped where that can be done, unless this process and the daemon are under MPS.
  kMapped,  // This process, on the daemon's weights. A call for which it cannot fails.
  kServed,  // The daemon.
};

// "auto", "mapped" or "served". `setting` names the source of `name` in an error.
absl::StatusOr<LaunchMode> LaunchModeNamed(std::string_view setting, std::string_view name);

struct ClientOptions {
  // "unix:PATH" or "HOST:PORT", or several with commas between; by default DefaultAddress().
  std::string address;
  absl::Duration timeout = absl::Minutes(5);  // Of each call that sets none.
  absl::Duration connect_timeout = absl::Seconds(30);
  // Without a lease there are no regions and no LoadExperts, and the first call connects.
  bool lease = true;
  Door door = Door::kAuto;  // Of each call that sets none.
  TlsOptions tls;
  // How long the daemon keeps the lease after the connection is lost, for the client to resume it.
  absl::Duration grace;
  // If the daemon at a single address holds a shard, a client with a lease looks for the other
  // shards at all of that host name's addresses. This keeps it to the one daemon.
  bool alone = false;
  std::optional<LaunchMode> launch;  // By default $EXPERTD_LAUNCH, or kAuto.
  // Of the kernel modules, for mapped launches. By default $EXPERTD_MODULE_DIR, else ../lib/expertd
  // from this program, else where expertd was configured to be installed.
  std::string module_dir;
};

class ShardSet;

// Resident weights, made by Client::LoadExperts.
class Experts {
 public:
  Experts() = default;
  Experts(Experts&& other) noexcept = default;
  Experts& operator=(Experts&& other) noexcept;
  ~Experts();

  uint64_t handle() const { return handle_; }
  const ExpertsInfo& info() const { return info_; }

  // What the destructor does, with the daemon's answer.
  absl::Status Release();

 private:
  friend class Client;

  std::shared_ptr<Connection> connection_;
  uint64_t handle_ = 0;
  ExpertsInfo info_;
};

// Thread-safe. A call blocks until its outputs are written or its timeout passes, unless it is
// stream-ordered. Once it has returned nothing of it is written, so one that the daemon is running
// on outputs in regions outlasts its timeout. Regions, experts and plans belong to the client that
// made them.
//
// A call that finds its connection lost connects again, and is repeated once. If the lease has
// ended meanwhile, the client has a new one, in which its earlier handles are NOT_FOUND.
//
// A client of several daemons, as docs/shards.md describes, serves their models as one. It takes
// tensors in host memory, and can make no regions, experts or plans.
//
// gRPC does not survive fork(). In the child of a process that has connected, Connect
// and every call fail with FAILED_PRECONDITION, and destructors leave the parent's
// lease alone.
class Client {
 public:
  static absl::StatusOr<Client> Connect(const ClientOptions& options = {});

  Client() = default;  // Closed.
  Client(Client&& other) noexcept = default;
  Client& operator=(Client&& other) noexcept;
  ~Client();

  // Ends the lease, which frees all that it owns. Calls in flight and later calls fail
  // with FAILED_PRECONDITION. After any stream-ordered call, it first waits for that GPU.
  void Close();

  std::string address() const;
  // For another gRPC client to send as "expertd-lease" metadata.
  std::string lease() const;
  // Whether regions can be mapped.
  bool local() const;
  // Whether calls can be stream-ordered: with a lease, on one daemon's Unix socket.
  bool orders_streams() const;

  // The first failure of the stream-ordered calls that their streams have got past, since the last
  // check. It does not wait for a stream, so synchronise first. A failure goes to the first thread
  // that checks, and to each other that has enqueued a call since it last checked. Each op checks
  // first, and if there is a failure gives that and does not run.
  absl::Status Check() const;

  // Maps the layer now, as its first stream-ordered call on that GPU would, and tells whether such
  // calls are mapped.
  absl::StatusOr<bool> MapLayer(const LayerRef& layer, int ordinal, Timeout timeout = {}) const;

  // OK if the daemon is serving.
  absl::Status CheckHealth(Timeout timeout = {}) const;
  absl::StatusOr<DeviceList> ListDevices(Timeout timeout = {}) const;
  absl::StatusOr<std::vector<ModelInfo>> ListModels(Timeout timeout = {}) const;
  absl::StatusOr<std::vector<MetricSample>> GetMetrics(Timeout timeout = {}) const;

  // For a folder in the daemon's --model_root, as docs/several-models.md describes. Neither has a
  // timeout unless it is given one. A load that times out changes nothing. An unload returns once
  // the calls in flight have ended, and is refused while a client maps the model.
  absl::StatusOr<ModelInfo> LoadModel(const std::string& name, Timeout timeout = {}) const;
  absl::Status UnloadModel(const std::string& name, Timeout timeout = {}) const;

  absl::StatusOr<Region> CreateRegion(const RegionOptions& options, Timeout timeout = {}) const;
  absl::Status CopyRegion(RegionOffset to, RegionOffset from, uint64_t bytes,
                          Timeout timeout = {}) const;
  absl::StatusOr<Experts> LoadExperts(const LoadExpertsArgs& args, Timeout timeout = {}) const;
  absl::StatusOr<Plan> CreatePlan(const Recording& recording, int64_t max_tokens,
                                  Timeout timeout = {}) const;

  using Result = absl::StatusOr<CallReport>;
  Result TopkSoftmax(const TopkSoftmaxArgs& args, const CallOptions& options = {}) const;
  Result Route(const RouteArgs& args, const CallOptions& options = {}) const;
  Result MoeAlignBlockSize(const MoeAlignBlockSizeArgs& args,
                           const CallOptions& options = {}) const;
  Result MoePermute(const MoePermuteArgs& args, const CallOptions& options = {}) const;
  Result MoeUnpermute(const MoeUnpermuteArgs& args, const CallOptions& options = {}) const;
  Result MoeSum(const MoeSumArgs& args, const CallOptions& options = {}) const;
  Result FusedMoe(const FusedMoeArgs& args, const CallOptions& options = {}) const;
  Result MoeLayer(const MoeLayerArgs& args, const CallOptions& options = {}) const;

  Result PerTokenGroupQuant(const PerTokenGroupQuantArgs& args,
                            const CallOptions& options = {}) const;
  Result IndexerKQuantAndCache(const IndexerKQuantAndCacheArgs& args,
                               const CallOptions& options = {}) const;
  Result GatherIndexerKQuantCache(const GatherIndexerKQuantCacheArgs& args,
                                  const CallOptions& options = {}) const;
  Result Fp8MqaLogits(const Fp8MqaLogitsArgs& args, const CallOptions& options = {}) const;
  Result Fp8PagedMqaLogits(const Fp8PagedMqaLogitsArgs& args,
                           const CallOptions& options = {}) const;
  Result TopKPerRowPrefill(const TopKPerRowPrefillArgs& args,
                           const CallOptions& options = {}) const;
  Result TopKPerRowDecode(const TopKPerRowDecodeArgs& args, const CallOptions& options = {}) const;
  Result IndexerSelect(const IndexerSelectArgs& args, const CallOptions& options = {}) const;

 private:
  friend class OpCall;

  // For what concerns one daemon.
  absl::Status CheckSingle(const char* what) const;

  // At most one is set.
  std::shared_ptr<Connection> connection_;
  std::shared_ptr<ShardSet> shard_set_;
};

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_H_
