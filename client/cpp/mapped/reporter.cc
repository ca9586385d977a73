#include "client/cpp/mapped/reporter.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <cstring>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/cpp/transport/connection.h"
#include "expertd/v1/mapping.pb.h"

namespace expertd {
inline namespace api {
namespace {

constexpr absl::Duration kReportEvery = absl::Seconds(1);
// A daemon that is starting waits for the holder meanwhile.
constexpr absl::Duration kReportTimeout = absl::Seconds(2);

void EncodeCalls(const ExpertdCallCounts& counts, v1::MappedCalls& message) {
  message.set_calls(counts.calls);
  message.set_tokens(counts.tokens);
  message.set_failures(counts.failures);
}

// Both are as MappedLayer::ReadCounters gives them, but `before` may be empty.
void EncodeGrowth(std::vector<uint64_t> counters, const std::vector<uint64_t>& before,
                  v1::MappedLayerUse& use) {
  for (size_t i = 0; i < before.size(); ++i) counters[i] -= before[i];
  LayerTotals totals;
  std::memcpy(&totals, counters.data(), sizeof totals);
  EncodeCalls(totals.fused_moe, *use.mutable_fused_moe());
  EncodeCalls(totals.moe_layer, *use.mutable_moe_layer());
  use.set_sampled_ids(counters.back());
  const auto tokens = absl::MakeSpan(counters).subspan(sizeof totals / sizeof(uint64_t));
  if (std::ranges::any_of(tokens, std::identity())) {
    use.set_expert_tokens(reinterpret_cast<const char*>(tokens.data()),
                          (tokens.size() - 1) * sizeof(uint64_t));
  }
}

}  // namespace

Reporter::Reporter(Connection& connection, std::function<MappedLayers()> layers,
                   std::unique_ptr<Holder> holder)
    : connection_(connection), layers_(std::move(layers)), holder_(std::move(holder)) {}

absl::Status Reporter::Start() {
  constexpr char kCannot[] = "cannot start the thread that reports mapped calls";
  const int fd = eventfd(0, EFD_CLOEXEC);
  if (fd < 0) return absl::ErrnoToStatus(errno, kCannot);
  wakeup_ = std::make_unique<UnsharedFd>(fd);
  try {
    thread_ = std::jthread(std::bind_front(&Reporter::Run, this));
  } catch (const std::system_error& error) {
    return absl::ResourceExhaustedError(absl::StrCat(kCannot, ": ", error.what()));
  }
  return absl::OkStatus();
}

Reporter::~Reporter() {
  if (thread_.joinable()) {
    thread_.request_stop();
    eventfd_write(wakeup_->get(), 1);
    thread_.join();
  }
  Report(/*last=*/true);
}

void Reporter::Run(const std::stop_token& stop) {
  pollfd watched[] = {{holder_ ? holder_->listener() : -1, POLLIN}, {wakeup_->get(), POLLIN}};
  for (absl::Time due = absl::Now() + kReportEvery; !stop.stop_requested();) {
    const absl::Duration left = std::clamp(due - absl::Now(), absl::ZeroDuration(), kReportEvery);
    const int ready = poll(watched, std::size(watched), absl::ToInt64Milliseconds(left));
    if (ready > 0 && watched[0].revents != 0) holder_->Answer(layers_());
    if (ready != 0) continue;
    Report(/*last=*/false);
    due = absl::Now() + kReportEvery;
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
    EncodeGrowth(now[i], reported_[i], use);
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
