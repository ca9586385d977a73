#include "client/cpp/mapped/reporter.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <utility>

#include "absl/time/time.h"
#include "client/cpp/base/macros.h"
#include "client/cpp/transport/connection.h"
#include "common/start_thread.h"
#include "expertd/v1/mapping.pb.h"

namespace expertd {
inline namespace api {
namespace {

constexpr std::chrono::seconds kReportEvery{1};
// A daemon that is starting waits for the holder meanwhile.
constexpr absl::Duration kReportTimeout = absl::Seconds(2);

void EncodeCalls(const ExpertdCallCounts& counts, v1::MappedCalls& message) {
  message.set_calls(counts.calls);
  message.set_tokens(counts.tokens);
  message.set_failures(counts.failures);
}

// Both are as MappedLayer::ReadCounters gives them, but `before` may be empty.
void EncodeGrowth(std::vector<uint64_t> counters, const std::vector<uint64_t>& before,
                  const ops::Layer& layer, v1::MappedLayerUse& use) {
  for (size_t i = 0; i < before.size(); ++i) counters[i] -= before[i];
  LayerTotals totals;
  std::memcpy(&totals, counters.data(), sizeof totals);
  EncodeCalls(totals.fused_moe, *use.mutable_fused_moe());
  EncodeCalls(totals.moe_layer, *use.mutable_moe_layer());
  use.set_sampled_ids(counters.back());
  const auto tokens = absl::MakeSpan(counters).subspan(sizeof totals / sizeof(uint64_t));
  // Every rank counts all the ids, so each reports those of its own share.
  const auto first = tokens.begin() + layer.first_expert;
  std::fill(tokens.begin(), first, 0);
  std::fill(first + layer.routed.spec.experts, tokens.end() - 1, 0);
  if (std::ranges::any_of(tokens, std::identity())) {
    use.set_expert_tokens(reinterpret_cast<const char*>(tokens.data()),
                          (tokens.size() - 1) * sizeof(uint64_t));
  }
}

}  // namespace

Reporter::Reporter(Connection& connection, std::function<MappedLayers()> layers, uid_t daemon_user)
    : connection_(connection),
      layers_(std::move(layers)),
      holder_(connection.socket_path(), daemon_user) {}

absl::Status Reporter::Start() {
  const int fd = eventfd(0, EFD_CLOEXEC);
  if (fd < 0)
    return absl::ErrnoToStatus(errno, "cannot make an eventfd for reporting mapped calls");
  wakeup_ = std::make_unique<UnsharedFd>(fd);
  if (const absl::Status listens = holder_.Listen(); !listens.ok()) {
    std::fprintf(stderr,
                 "expertd: warning: a daemon that restarts cannot adopt the weights that this "
                 "process maps, and needs room for a second copy: %s\n",
                 std::string(listens.message()).c_str());
  }
  EXPERTD_CLIENT_ASSIGN(
      thread_, StartThread("reporting mapped calls", std::bind_front(&Reporter::Run, this)));
  return absl::OkStatus();
}

Reporter::~Reporter() {
  if (!thread_.joinable()) return;
  thread_.request_stop();
  eventfd_write(wakeup_->get(), 1);
  thread_.join();
  Report(/*last=*/true);
}

void Reporter::Run(const std::stop_token& stop) {
  // Sooner than a new daemon has opened its GPU, and looks for holders.
  constexpr int kListenEveryMs = 100;
  auto due = std::chrono::steady_clock::now() + kReportEvery;
  for (bool accepts = true; !stop.stop_requested();) {
    holder_.Listen().IgnoreError();
    // After a failed accept, as for want of descriptors, the listener stays readable.
    pollfd watched[] = {{accepts ? holder_.listener() : -1, POLLIN}, {wakeup_->get(), POLLIN}};
    poll(watched, std::size(watched), kListenEveryMs);
    accepts = watched[0].revents == 0 || holder_.Answer(layers_());
    if (stop.stop_requested() || std::chrono::steady_clock::now() < due) continue;
    Report(/*last=*/false);
    due = std::chrono::steady_clock::now() + kReportEvery;
  }
}

// What does not reach a daemon goes with the next report.
void Reporter::Report(bool last) {
  const MappedLayers layers = layers_();
  reported_.resize(layers.size());
  std::vector<std::vector<uint64_t>> now = reported_;
  v1::ReportMappedRequest request;
  request.set_last(last);
  for (size_t i = 0; i < layers.size(); ++i) {
    v1::MappedLayerUse& use = *request.add_layers();
    use.set_fingerprint(layers[i]->source().fingerprint);
    use.set_layer(layers[i]->source().number);
    absl::StatusOr<std::vector<uint64_t>> counters = layers[i]->ReadCounters();
    if (!counters.ok()) continue;  // The caller learns of a broken context from its own calls.
    now[i] = *std::move(counters);
    EncodeGrowth(now[i], reported_[i], layers[i]->view(), use);
  }
  v1::ReportMappedResponse response;
  const auto send = [&](absl::Duration timeout) {
    return connection_.Call(PathOf("ReportMapped"), request, &response, timeout);
  };
  const absl::Status sent =
      last ? send(kReportTimeout) : connection_.Reconnecting(kReportTimeout, send);
  if (sent.ok()) reported_ = std::move(now);
}

}  // namespace api
}  // namespace expertd
