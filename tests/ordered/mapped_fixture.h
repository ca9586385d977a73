// A client that maps the layers of a daemon with the mock GPU, on the mock CUDA driver.

#ifndef EXPERTD_TESTS_ORDERED_MAPPED_FIXTURE_H_
#define EXPERTD_TESTS_ORDERED_MAPPED_FIXTURE_H_

#include <string>
#include <vector>

#include "tests/ordered/mock_driver.h"
#include "tests/service/harness.h"
#include "tests/support/checkpoint.h"

namespace expertd::test {

class Mapped : public testing::Test {
 protected:
  static constexpr int64_t kHidden = 64, kRows = 3, kLayers = 2;

  Mapped() {
    Driver() = {.mps = false};
    setenv("EXPERTD_MPS_WARNING", "0", 1);
    setenv("EXPERTD_MOCK_FOLDER", modules.path().c_str(), 1);
    for (const char* name : {"sharing", "time_sliced"}) modules.Set(name);
    modules.MockCuda();
    WriteCheckpoint(root / "m", Qwen2Moe({.layers = kLayers}));
    for (size_t i = 0; i < x.size(); ++i) x[i] = 0x3e00 + i * 37 % 256 + (i % 3 == 0 ? 0x8000 : 0);
  }
  ~Mapped() override {
    unsetenv("EXPERTD_MPS_WARNING");
    unsetenv("EXPERTD_MOCK_FOLDER");
  }

  void StartDaemon(std::vector<std::string> flags = {}, const char* devices = "cuda:0") {
    flags.insert(flags.end(), {modules.flag(), "--model_root=" + root.string(),
                               "--reserve_tokens=" + std::to_string(reserve_tokens)});
    daemon = Must(Daemon::Launch({.devices = devices,
                                  .model = root / "m",
                                  .listen = {address},
                                  .flags = flags,
                                  .log_file = modules.path() / "log"}));
  }

  Client Connect(std::optional<LaunchMode> launch = {}) const {
    return Must(
        Client::Connect({.address = address, .launch = launch, .module_dir = modules.path()}));
  }

  void Start(std::vector<std::string> flags = {}, const char* devices = "cuda:0") {
    StartDaemon(std::move(flags), devices);
    client = Connect();
  }

  absl::Status EnqueueLayer(int64_t layer = 0) {
    return client
        .MoeLayer({.layer = {.layer = layer},
                   .x = Tensor::Cuda(x.data(), DType::kBf16, {kRows, kHidden}),
                   .out = Tensor::Cuda(out.data(), DType::kF32, {kRows, kHidden})},
                  {.stream = stream.handle()})
        .status();
  }

  absl::Status EnqueueExperts() {
    return client
        .FusedMoe({.experts = LayerRef{.layer = 1},
                   .x = Tensor::Cuda(x.data(), DType::kBf16, {kRows, kHidden}),
                   .topk_weights = Tensor::Cuda(weights.data(), DType::kF32, {kRows, 2}),
                   .topk_ids = Tensor::Cuda(ids.data(), DType::kI32, {kRows, 2}),
                   .out = Tensor::Cuda(out.data(), DType::kF32, {kRows, kHidden})},
                  {.stream = stream.handle()})
        .status();
  }

  // What the daemon makes of x, in a blocking call.
  std::vector<float> Served(int64_t layer = 0) const {
    std::vector<float> result(out.size());
    Must(Connect().MoeLayer({.layer = {.layer = layer},
                             .x = Tensor::Host(x.data(), DType::kBf16, {kRows, kHidden}),
                             .out = Tensor::Host(result.data(), DType::kF32, {kRows, kHidden})}));
    return result;
  }

  absl::Status Finish() {
    stream.Synchronize();
    return client.Check();
  }

  // The sum of the series that have these labels.
  double Metric(const std::string& name,
                const std::map<std::string, std::string>& labels = {}) const {
    double sum = 0;
    for (const MetricSample& sample : Must(Connect().GetMetrics())) {
      if (sample.name == name && std::ranges::includes(sample.labels, labels)) sum += sample.value;
    }
    return sum;
  }

  std::string Log() const { return ReadFile(modules.path() / "log"); }

  int64_t reserve_tokens = 4;
  std::vector<uint16_t> x = std::vector<uint16_t>(kRows * kHidden);
  std::vector<float> out = std::vector<float>(kRows * kHidden);
  std::vector<float> weights = {0.5, 0.25, 1, 2, 0.75, 0.125};
  std::vector<int32_t> ids = {0, 7, 7, -1, 3, 7};
  const Modules modules;
  const std::filesystem::path root = modules.path() / "root";
  const std::string address = "unix:" + (modules.path() / "socket").string();
  Daemon daemon;
  MockStream stream;
  Client client;
};

}  // namespace expertd::test

#endif  // EXPERTD_TESTS_ORDERED_MAPPED_FIXTURE_H_
