#include "client/cpp/shards/shard_set.h"

#include <algorithm>
#include <map>
#include <optional>
#include <tuple>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "client/cpp/base/macros.h"
#include "client/cpp/transport/addresses.h"
#include "client/cpp/transport/connection.h"
#include "common/start_thread.h"
#include "kernels/abi/base/weight_formats.h"

namespace expertd {
inline namespace api {
namespace {

constexpr std::chrono::seconds kSearchEvery{5};
// An address where nothing answers holds a search up for so long.
constexpr absl::Duration kJoinTimeout = absl::Seconds(5);
constexpr size_t kMostFaults = 4;

// Whether the failure lies in this client's options, so that no daemon's coming or going would cure
// it.
bool IsOwnFault(const absl::Status& status) {
  return absl::IsInvalidArgument(status) || absl::IsNotFound(status) ||
         absl::IsPermissionDenied(status);
}

// The fingerprint is the checkpoint's, and shows neither --dtype nor --quantize.
bool SameModel(const ModelInfo& a, const ModelInfo& b) {
  const auto held_as = [](const LayerInfo& layer) {
    return std::pair(layer.experts.dtype, layer.experts.format);
  };
  return a.fingerprint == b.fingerprint && !a.layers.empty() &&
         std::ranges::equal(a.layers, b.layers, {}, held_as, held_as);
}

// Null if `models` lacks it.
const ModelInfo* FindSame(const std::vector<ModelInfo>& models, const ModelInfo& wanted) {
  const auto same =
      std::ranges::find_if(models, [&](auto& each) { return SameModel(each, wanted); });
  return same == models.end() ? nullptr : &*same;
}

bool HaveOneInCommon(const std::vector<ModelInfo>& a, const std::vector<ModelInfo>& b) {
  return std::ranges::any_of(a,
                             [&](const ModelInfo& each) { return FindSame(b, each) != nullptr; });
}

// Such as "bf16", or "bf16, int4" for quantised weights. A newer daemon's format has no name here.
std::string PrecisionText(const ExpertsInfo& experts) {
  std::string dtype(DTypeName(experts.dtype));
  const auto format = static_cast<size_t>(experts.format);
  if (experts.format == WeightFormat::kPlain || format >= std::size(kWeightFormats)) return dtype;
  return absl::StrCat(dtype, ", ", kWeightFormats[format].keyword);
}

std::string Holding(const std::vector<ModelInfo>& models, int64_t shards) {
  const auto format = [](std::string* text, const ModelInfo& model) {
    absl::StrAppend(text, "\"", absl::Utf8SafeCHexEscape(model.name), "\" (",
                    model.fingerprint.substr(0, 12), ", ", PrecisionText(model.layers[0].experts),
                    ")");
  };
  return absl::StrCat("one of ", shards, " shards of ", absl::StrJoin(models, " and ", format));
}

// Adds one shard's experts to the whole model's. Each has the router and the shared experts.
void AddShard(const ModelInfo& shard, ModelInfo& whole) {
  for (size_t i = 0; i < whole.layers.size(); ++i) {
    const ExpertsInfo& part = shard.layers[i].experts;
    whole.layers[i].experts.experts += part.experts;
    whole.layers[i].experts.bytes += part.bytes;
    whole.layers[i].bytes += part.bytes;
    whole.bytes += part.bytes;
  }
}

}  // namespace

ShardSet::ShardSet(ClientOptions options, std::vector<std::string> addresses)
    : options_(std::move(options)), addresses_(std::move(addresses)) {}

absl::StatusOr<std::shared_ptr<ShardSet>> ShardSet::Open(const ClientOptions& options,
                                                         std::vector<std::string> addresses) {
  // A forked child has none of the threads that the destructor would wait for.
  std::shared_ptr<ShardSet> shard_set(new ShardSet(options, std::move(addresses)),
                                      [](ShardSet* unused) {
                                        if (!unused->owner_.forked()) delete unused;
                                      });
  EXPERTD_CLIENT_TRY(shard_set->Start());
  return shard_set;
}

absl::Status ShardSet::Start() {
  std::map<size_t, std::shared_ptr<Replica>> found;
  Search([&](size_t order, std::shared_ptr<Replica> replica) {
    const std::lock_guard lock(mutex_);
    found[order] = std::move(replica);
  });
  EXPERTD_CLIENT_TRY(CheckInterrupt());
  if (!own_fault_.ok()) return own_fault_;
  if (found.empty()) return absl::UnavailableError(absl::StrJoin(faults_, "; "));
  std::map<int64_t, const Replica*> shards;
  for (const auto& [order, replica] : found) {
    if (replicas_.empty()) {
      first_address_ = replica->client.address();
      models_ = replica->models;
      shards_ = replica->shard.count;
    }
    EXPERTD_CLIENT_TRY(CheckAgrees(*replica));
    std::erase_if(models_, [&held = replica->models](auto& each) { return !FindSame(held, each); });
    shards.emplace(replica->shard.index, replica.get());
    replicas_.push_back(replica);
  }
  if (std::ssize(shards) < shards_) {
    return Missing(faults_.empty() ? absl::StatusCode::kFailedPrecondition
                                   : absl::StatusCode::kUnavailable);
  }
  shards.erase(replicas_.front()->shard.index);
  for (ModelInfo& whole : models_) {
    for (const auto& [index, replica] : shards) AddShard(*FindSame(replica->models, whole), whole);
    for (LayerInfo& layer : whole.layers) layer.experts.first_expert = 0;
    whole.shard = {};
  }
  EXPERTD_CLIENT_TRY(On(kAnyShard, Deadline(options_.connect_timeout),
                        [&](const Client& one, Timeout left) -> absl::Status {
                          EXPERTD_CLIENT_ASSIGN(devices_, one.ListDevices(left));
                          return absl::OkStatus();
                        }));
  const std::lock_guard lock(mutex_);
  EXPERTD_CLIENT_ASSIGN(watcher_, StartThread("watching the shards", &ShardSet::Watch, this));
  return absl::OkStatus();
}

void ShardSet::Search(absl::FunctionRef<void(size_t, std::shared_ptr<Replica>)> found) {
  std::vector<Target> targets;
  for (const std::string& address : addresses_) {
    const absl::StatusOr<std::vector<Target>> resolved = Resolve(address);
    const std::lock_guard lock(mutex_);
    if (!resolved.ok()) NoteFault(resolved.status());
    for (const Target& target : resolved.value_or(std::vector<Target>())) {
      if (std::ranges::count(targets, target.address, &Target::address) == 0)
        targets.push_back(target);
    }
  }
  // Daemons that have left DNS are checked too, but are not looked for again.
  const size_t listed = targets.size();
  Replicas known(listed);
  std::unique_lock lock(mutex_);
  for (const auto& replica : replicas_) {
    const auto target = std::ranges::find(targets, replica->client.address(), &Target::address);
    (target == targets.end() ? known.emplace_back() : known[target - targets.begin()]) = replica;
  }
  lock.unlock();
  pool_.Run(known.size(), [&](size_t i) {
    if ((known[i] != nullptr && Keep(known[i])) || i >= listed) return;
    absl::StatusOr<std::shared_ptr<Replica>> replica = Join(targets[i]);
    if (replica.ok()) return found(i, *std::move(replica));
    const std::lock_guard noting(mutex_);
    NoteFault(replica.status());
  });
}

bool ShardSet::Keep(const std::shared_ptr<Replica>& replica) {
  const Shard shard = replica->shard;
  const auto models = replica->client.ListModels(kJoinTimeout);
  if (models.ok() && HaveOneInCommon(*models, models_) &&
      models->front().shard.index == shard.index && models->front().shard.count == shard.count) {
    const std::lock_guard lock(mutex_);
    replica->models = *models;
    return true;
  }
  // Neither a refusal for its limits nor an interrupt here tells what the daemon holds.
  if (absl::IsResourceExhausted(models.status()) || absl::IsCancelled(models.status())) return true;
  std::unique_lock lock(mutex_);
  const auto twin = [&](const auto& other) {
    return other != replica && other->shard.index == shard.index;
  };
  // Keep a replica that is only slow, if its shard has no other.
  if (absl::IsDeadlineExceeded(models.status()) && std::ranges::none_of(replicas_, twin))
    return true;
  std::erase(replicas_, replica);
  lock.unlock();
  // Closing a replica that hangs sends its calls to another. Calls on a daemon that is stopping are
  // left to finish.
  if (absl::IsDeadlineExceeded(models.status())) replica->client.Close();
  return false;
}

absl::StatusOr<std::shared_ptr<ShardSet::Replica>> ShardSet::Join(const Target& target) const {
  ClientOptions options = options_;
  options.address = target.address;
  options.alone = true;
  options.connect_timeout = std::min(options.connect_timeout, kJoinTimeout);
  options.grace = absl::ZeroDuration();
  if (options.tls.server_name.empty() && !options.tls.ca.empty())
    options.tls.server_name = target.host;
  auto replica = std::make_shared<Replica>();
  EXPERTD_CLIENT_ASSIGN(replica->client, Client::Connect(options));
  EXPERTD_CLIENT_ASSIGN(replica->models, replica->client.ListModels(options.connect_timeout));
  if (!replica->models.empty()) replica->shard = replica->models.front().shard;  // All have one.
  return replica;
}

absl::Status ShardSet::CheckAgrees(const Replica& replica) const {
  if (replica.models.empty()) {
    return absl::FailedPreconditionError(
        absl::StrCat("expertd at ", replica.client.address(), " has no model"));
  }
  if (HaveOneInCommon(replica.models, models_) && replica.shard.count == shards_)
    return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("the shards disagree: ", replica.client.address(), " has ",
                   Holding(replica.models, replica.shard.count), ", but ", first_address_, " has ",
                   Holding(models_, shards_)));
}

void ShardSet::Watch() {
  const auto admit = [this](size_t, std::shared_ptr<Replica> replica) {
    const absl::Status agrees = CheckAgrees(*replica);
    const std::lock_guard lock(mutex_);
    if (!agrees.ok()) return NoteFault(agrees);
    if (!closed_) replicas_.push_back(std::move(replica));
    changed_.notify_all();
  };
  // Closing waits for this thread, which should not wait for a silent address meanwhile.
  const InterruptScope until_closed([this] {
    const std::lock_guard lock(mutex_);
    return closed_;
  });
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait_for(lock, kSearchEvery, [this] { return closed_ || search_wanted_; });
    if (closed_) return;
    search_wanted_ = false;
    faults_.clear();
    ++searches_begun_;
    lock.unlock();
    Search(admit);
    lock.lock();
    ++searches_ended_;
    changed_.notify_all();
  }
}

void ShardSet::Close() {
  if (owner_.forked()) return;
  std::unique_lock lock(mutex_);
  closed_ = true;
  const std::jthread watcher = std::move(watcher_);
  const Replicas replicas = std::move(replicas_);
  replicas_.clear();
  changed_.notify_all();
  lock.unlock();
  for (const auto& replica : replicas) replica->client.Close();
}

absl::Time ShardSet::Deadline(Timeout timeout) const {
  return absl::Now() + timeout.value_or(options_.timeout);
}

std::shared_ptr<ShardSet::Replica> ShardSet::Pick(int64_t shard, const ModelInfo* model) {
  // One that lacks the model is still asked last: it may have loaded it since, or else says so.
  const auto rank = [&](const Replica& replica) {
    return std::tuple(model != nullptr && !FindSame(replica.models, *model), replica.calls,
                      replica.last_use);
  };
  std::shared_ptr<Replica> best;
  for (const auto& replica : replicas_) {
    if (shard != kAnyShard && replica->shard.index != shard) continue;
    if (best == nullptr || rank(*replica) < rank(*best)) best = replica;
  }
  return best;
}

absl::Status ShardSet::On(int64_t shard, absl::Time deadline,
                          absl::FunctionRef<absl::Status(const Client&, Timeout)> call,
                          const ModelInfo* model) {
  if (owner_.forked()) return ForkedError();
  std::optional<uint64_t> last_search;  // The one search that this call waits for.
  Replicas used;  // Held here so that a dropped replica closes outside the lock.
  std::unique_lock lock(mutex_);
  while (!closed_) {
    if (const std::shared_ptr<Replica> replica = Pick(shard, model)) {
      const auto holds = [&] { return model != nullptr && FindSame(replica->models, *model); };
      const bool held = holds();
      ++replica->calls;
      replica->last_use = ++uses_;
      lock.unlock();
      absl::Status status = call(replica->client, deadline - absl::Now());
      // The caller may be at fault, or the daemon may have other weights by now.
      const bool doubtful =
          absl::IsFailedPrecondition(status) || (held && absl::IsNotFound(status));
      const bool lost = absl::IsUnavailable(status) || (doubtful && !Keep(replica));
      lock.lock();
      --replica->calls;
      used.push_back(replica);
      if (!lost && doubtful && held && !holds()) continue;  // Another replica may still have it.
      if (!lost) return status;
      if (std::erase(replicas_, replica) > 0) NoteFault(status);
      continue;
    }
    if (!last_search) {
      last_search = searches_begun_ + 1;
      search_wanted_ = true;
      changed_.notify_all();
    }
    if (searches_ended_ >= *last_search || absl::Now() >= deadline || !watcher_.joinable()) {
      return Missing(absl::StatusCode::kUnavailable);
    }
    const absl::Time slice_end = absl::Now() + absl::FromChrono(kWaitSlice);
    changed_.wait_until(lock, absl::ToChronoTime(std::min(deadline, slice_end)));
    lock.unlock();
    EXPERTD_CLIENT_TRY(CheckInterrupt());
    lock.lock();
  }
  return ClosedError();
}

absl::Status ShardSet::CheckHealth(Timeout timeout) {
  const absl::Time deadline = Deadline(timeout);
  for (int64_t shard = 0; shard < shards_; ++shard) {
    EXPERTD_CLIENT_TRY(
        On(shard, deadline, [](const Client& one, Timeout left) { return one.CheckHealth(left); }));
  }
  return absl::OkStatus();
}

void ShardSet::NoteFault(const absl::Status& fault) {
  if (IsOwnFault(fault)) own_fault_.Update(fault);
  if (faults_.size() < kMostFaults) faults_.emplace_back(fault.message());
}

absl::Status ShardSet::Missing(absl::StatusCode code) const {
  const int64_t experts = models_[0].layers[0].experts.global_experts;
  std::vector<std::string> gaps;
  for (Shard shard = {0, shards_}; shard.index < shards_; ++shard.index) {
    const auto holds = [&](const auto& replica) { return replica->shard.index == shard.index; };
    if (std::ranges::any_of(replicas_, holds)) continue;
    gaps.push_back(absl::StrCat(shard.Begin(experts), " to ", shard.End(experts) - 1, " (shard ",
                                shard.index, "/", shards_, ")"));
  }
  return {code, absl::StrCat("no daemon has experts ", absl::StrJoin(gaps, ", "),
                             faults_.empty() ? "" : ": ", absl::StrJoin(faults_, "; "))};
}

}  // namespace api
}  // namespace expertd
