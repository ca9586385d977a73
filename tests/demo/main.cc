// Starts a daemon, runs one MoE layer in it from this process, and checks and times the result.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <exception>
#include <optional>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/flags/usage.h"
#include "absl/flags/usage_config.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "expertd/client.h"
#include "expertd/daemon.h"
#include "kernels/ops/limits.h"
#include "kernels/ops/tensor.h"
#include "kernels/ops/weight_format.h"
#include "service/base/status.h"
#include "tests/demo/oracle.h"
#include "tests/support/checkpoint.h"
#include "tests/support/files.h"

ABSL_FLAG(
    std::string, model, "",
    "A checkpoint whose first MoE layer to run; by default a random one of Qwen3-30B's shape");
ABSL_FLAG(std::vector<std::string>, tokens, std::vector<std::string>({"1", "16", "128", "1024"}),
          "Tokens a call");
ABSL_FLAG(std::string, devices, "auto", "Passed to the daemon");
ABSL_FLAG(std::string, address, "",
          "The Unix socket of a daemon that serves --model; by default one is started");
ABSL_FLAG(double, seconds, 1, "How long to time each row");
ABSL_FLAG(int64_t, experts, 128, "Of the random layer");

namespace expertd::demo {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr double kTolerance = 1e-2;
constexpr double kFp8InputsTolerance = 2e-2;

// Calls take turns among several batches, so that small ones do not find their experts in a cache.
int64_t BatchCount(int64_t tokens) { return std::clamp<int64_t>(64 / tokens, 1, 16); }

struct Measurement {
  double seconds;  // The median call's.
  double weight_bytes;
  Error error;
  std::vector<std::string> kernels;
};

// Runs the first MoE layer on regions that hold [batches + 1, T, H]: the inputs, then the output.
class Runner {
 public:
  Runner(const Client& client, const service::Checkpoint& checkpoint, int64_t tokens)
      : client_(client),
        checkpoint_(checkpoint),
        settings_(checkpoint.settings()),
        layer_(checkpoint.layers().begin()->first),
        tokens_(tokens),
        batches_(BatchCount(tokens)),
        batch_bytes_(tokens * settings_.hidden * ElementBytes(checkpoint.dtype())) {}

  // With activations in shared host memory, or in the memory of `device` if that is not empty.
  absl::StatusOr<Measurement> Measure(const std::string& device) const {
    const uint64_t bytes = (batches_ + 1) * batch_bytes_;
    EXPERTD_ASSIGN_OR_RETURN(const Region host, client_.CreateRegion({.bytes = bytes}));
    Fill(host);
    std::optional<Region> on_device;
    if (!device.empty()) {
      EXPERTD_ASSIGN_OR_RETURN(on_device, client_.CreateRegion({bytes, device, /*map=*/false}));
      EXPERTD_RETURN_IF_ERROR(client_.CopyRegion(on_device->At(0), host.At(0), bytes));
    }
    const Region& region = on_device ? *on_device : host;

    EXPERTD_ASSIGN_OR_RETURN(CallReport report,
                             client_.MoeLayer(Args(region, 0), {.report = true}));
    if (on_device) {
      EXPERTD_RETURN_IF_ERROR(client_.CopyRegion(host.At(0), region.At(0), bytes));
    }
    const Error error = LayerError(checkpoint_, layer_, View(host, 0), View(host, batches_));
    EXPERTD_ASSIGN_OR_RETURN(const double weight_bytes, WeightBytes(region));
    EXPERTD_ASSIGN_OR_RETURN(const double seconds, Time(region));
    return Measurement{seconds, weight_bytes, error, std::move(report.kernels)};
  }

 private:
  ExpertdTensor View(const Region& host, int64_t batch) const {
    return ops::DenseView(static_cast<char*>(host.data()) + batch * batch_bytes_,
                          checkpoint_.dtype(), {tokens_, settings_.hidden});
  }

  void Fill(const Region& host) const {
    std::mt19937 random(tokens_);
    std::normal_distribution<float> normal;
    const int64_t count = batches_ * tokens_ * settings_.hidden;
    const ExpertdTensor inputs = ops::DenseView(host.data(), checkpoint_.dtype(), {count});
    for (int64_t i = 0; i < count; ++i) ops::StoreFloat(inputs, {i}, normal(random));
    std::memset(View(host, batches_).data, 0xff, batch_bytes_);  // NaN, until it is written.
  }

  MoeLayerArgs Args(const Region& region, int64_t batch) const {
    const auto view = [&](int64_t index) {
      return region.View(static_cast<DType>(checkpoint_.dtype()), {tokens_, settings_.hidden},
                         index * batch_bytes_);
    };
    return {.layer = {.layer = layer_},
            .x = view(batch),
            .out = view(batches_),
            .router_input = settings_.rms_epsilon > 0 ? view(batch) : Tensor()};
  }

  // What a call has to read, on average: each expert that it picks once, and the shared ones.
  absl::StatusOr<double> WeightBytes(const Region& region) const {
    double picked = 0;
    std::vector<int32_t> ids(tokens_ * settings_.top_k);
    for (int64_t batch = 0; batch < batches_; ++batch) {
      MoeLayerArgs args = Args(region, batch);
      args.topk_ids = Tensor::Host(ids.data(), DType::kI32, {tokens_, settings_.top_k});
      EXPERTD_RETURN_IF_ERROR(client_.MoeLayer(args).status());
      picked += std::set(ids.begin(), ids.end()).size();
    }
    const service::StoredLayer& layer = checkpoint_.layers().at(layer_);
    return picked / batches_ / settings_.experts *
               ops::ExpertsBytes(checkpoint_.Spec(layer.routed)) +
           ops::ExpertsBytes(checkpoint_.Spec(layer.shared));
  }

  absl::StatusOr<double> Time(const Region& region) const {
    std::vector<double> times;
    for (double total = 0; times.size() < 3 || total < absl::GetFlag(FLAGS_seconds);) {
      const MoeLayerArgs args = Args(region, std::ssize(times) % batches_);
      const Clock::time_point start = Clock::now();
      EXPERTD_RETURN_IF_ERROR(client_.MoeLayer(args).status());
      total += times.emplace_back(Seconds(Clock::now() - start).count());
    }
    std::sort(times.begin(), times.end());
    return times[times.size() / 2];
  }

  const Client& client_;
  const service::Checkpoint& checkpoint_;
  const service::MoeSettings& settings_;
  const int64_t layer_;
  const int64_t tokens_;
  const int64_t batches_;
  const uint64_t batch_bytes_;
};

absl::Status CheckRange(const char* flag, const std::string& text, int64_t min, int64_t max,
                        int64_t& value) {
  if (absl::SimpleAtoi(text, &value) && value >= min && value <= max) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("--%s has \"%s\", but takes numbers from %d to %d", flag, text, min, max));
}

// Returns its folder, which lies in `temporary`.
absl::StatusOr<std::string> WriteRandomLayer(std::optional<test::TempDir>& temporary) {
  test::MoeShape shape = test::kQwen3Shape30B;
  EXPERTD_RETURN_IF_ERROR(CheckRange("experts", std::to_string(absl::GetFlag(FLAGS_experts)),
                                     shape.top_k, ops::kMaxExperts, shape.experts));
  try {
    std::string dir = temporary.emplace().path() / "random-qwen3";
    absl::PrintF("Writing a random layer of Qwen3-30B's shape to %s\n", dir);
    test::WriteCheckpoint(dir, test::Qwen3Moe(shape));
    return dir;
  } catch (const std::exception& error) {
    return absl::UnavailableError(absl::StrFormat(
        "cannot write the random layer (%s); TMPDIR names a folder for it", error.what()));
  }
}

absl::Status PrintTable(const Client& client, const service::Checkpoint& checkpoint,
                        const std::vector<int64_t>& token_counts) {
  EXPERTD_ASSIGN_OR_RETURN(const DeviceList list, client.ListDevices());
  const DeviceInfo& device = list.devices.front();
  const service::MoeSettings& settings = checkpoint.settings();
  const service::Encoding& weights = checkpoint.layers().begin()->second.routed.front().served;
  absl::PrintF("\nLayer %d of %s (%s): hidden %d, %d of %d experts of width %d, %s\n",
               checkpoint.layers().begin()->first, checkpoint.name(), settings.model_type,
               settings.hidden, settings.top_k, settings.experts, settings.intermediate,
               weights.format == EXPERTD_WEIGHTS_PLAIN
                   ? std::string(ops::DTypeName(checkpoint.dtype()))
                   : service::EncodingText(weights));
  absl::PrintF("On %s (%s, %s). Latency is the median round trip from this process.\n\n",
               device.name, device.description, device.isa);
  absl::PrintF("tokens  activations  latency ms  weights GB/s    error  kernels\n");

  std::vector<std::string> places = {""};
  if (device.name != "cpu") places.push_back(device.name);
  bool matches = true;
  bool fp8_inputs = false;
  for (const std::string& place : places) {
    for (const int64_t tokens : token_counts) {
      EXPERTD_ASSIGN_OR_RETURN(const Measurement row,
                               Runner(client, checkpoint, tokens).Measure(place));
      absl::PrintF("%6d  %-11s  %10.3f  %12.1f  %7.1e  %s\n", tokens,
                   place.empty() ? "host" : place, row.seconds * 1e3,
                   row.weight_bytes / row.seconds / 1e9, row.error.relative,
                   absl::StrJoin(row.kernels, " "));
      matches &= row.error.relative <= (row.error.fp8_inputs ? kFp8InputsTolerance : kTolerance);
      fp8_inputs |= row.error.fp8_inputs;
    }
  }
  std::string tolerance = absl::StrFormat("%g", kTolerance);
  if (fp8_inputs)
    absl::StrAppendFormat(&tolerance, " (%g with FP8 activations)", kFp8InputsTolerance);
  if (!matches) return absl::InternalError("an error is above the tolerance of " + tolerance);
  absl::PrintF("\nEvery result is within %s of the float64 reference.\n", tolerance);
  return absl::OkStatus();
}

absl::Status Run() {
  std::vector<int64_t> token_counts;
  for (const std::string& text : absl::GetFlag(FLAGS_tokens)) {
    EXPERTD_RETURN_IF_ERROR(
        CheckRange("tokens", text, 1, ops::kMaxTokens, token_counts.emplace_back()));
  }
  if (token_counts.empty()) return absl::InvalidArgumentError("--tokens is empty");

  std::string dir = absl::GetFlag(FLAGS_model);
  if (const std::string address = absl::GetFlag(FLAGS_address); !address.empty()) {
    if (dir.empty()) return absl::InvalidArgumentError("--address needs the daemon's --model");
    EXPERTD_ASSIGN_OR_RETURN(const service::Checkpoint checkpoint, service::Checkpoint::Open(dir));
    EXPERTD_ASSIGN_OR_RETURN(const Client client, Client::Connect({.address = address}));
    return PrintTable(client, checkpoint, token_counts);
  }
  std::optional<test::TempDir> temporary;
  if (dir.empty()) {
    EXPERTD_ASSIGN_OR_RETURN(dir, WriteRandomLayer(temporary));
  }
  EXPERTD_ASSIGN_OR_RETURN(const service::Checkpoint checkpoint, service::Checkpoint::Open(dir));
  EXPERTD_ASSIGN_OR_RETURN(Daemon daemon,
                           Daemon::Launch({.devices = absl::GetFlag(FLAGS_devices), .model = dir}));
  temporary.reset();  // The mapping outlives the files, and an interrupt now leaves nothing behind.

  EXPERTD_ASSIGN_OR_RETURN(Client client, Client::Connect({.address = daemon.address()}));
  EXPERTD_RETURN_IF_ERROR(PrintTable(client, checkpoint, token_counts));
  client.Close();
  return daemon.Stop();
}

}  // namespace
}  // namespace expertd::demo

int main(int argc, char** argv) {
  absl::SetProgramUsageMessage("[--model=DIR] [--tokens=1,16,128]");
  absl::SetFlagsUsageConfig({.contains_help_flags = [](absl::string_view file) {
    return absl::EndsWith(file, "demo/main.cc");
  }});
  std::setvbuf(stdout, nullptr, _IOLBF, 0);  // Keeps its lines in order with the daemon's log.
  const bool only_flags = absl::ParseCommandLine(argc, argv).size() == 1;
  const absl::Status status = only_flags
                                  ? expertd::demo::Run()
                                  : absl::InvalidArgumentError("give a checkpoint as --model=DIR");
  if (!status.ok()) absl::FPrintF(stderr, "expertd_demo: %s\n", status.message());
  return status.ok() ? 0 : 1;
}
