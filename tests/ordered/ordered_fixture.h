// A client with a stream on the mock CUDA driver, and its daemon.

#ifndef EXPERTD_TESTS_ORDERED_ORDERED_FIXTURE_H_
#define EXPERTD_TESTS_ORDERED_ORDERED_FIXTURE_H_

#include <future>
#include <string>
#include <vector>

#include "tests/ordered/mock_driver.h"
#include "tests/service/harness.h"

namespace expertd::test {

// The CPU's daemon shares host memory. The mock "cuda:0" shares its own, and sets completion flags
// itself.
class OrderedFixture : public testing::TestWithParam<const char*> {
 protected:
  static constexpr int64_t kWidth = 16;

  OrderedFixture() {
    Driver() = {};
    modules.MockCuda();
    Start();
    client = Must(Client::Connect({.address = address, .timeout = absl::Minutes(1)}));
  }

  void Start(const char* device = GetParam()) {
    daemon = Must(Daemon::Launch({.devices = device,
                                  .listen = {address},
                                  .flags = {modules.flag(), "--max_lease_rings=4"},
                                  .log_file = modules.path() / "log"}));
  }

  bool on_gpu() const { return GetParam() != std::string("cpu"); }

  // values *= scale
  absl::Status Scale(std::vector<float>& values, float scale, MockStream& on,
                     Timeout timeout = {}) {
    const int64_t width = std::ssize(values);
    return client
        .MoeSum({.x = Tensor::Cuda(values.data(), DType::kF32, {1, 1, width}),
                 .scale = scale,
                 .out = Tensor::Cuda(values.data(), DType::kF32, {1, width})},
                {.timeout = timeout, .stream = on.handle()})
        .status();
  }

  // Runs `experts` on `id`, and puts the result in x.
  absl::Status RunExpert(const Experts& experts) {
    return client
        .FusedMoe({.experts = experts.handle(),
                   .x = Tensor::Cuda(ones.data(), DType::kBf16, {1, kWidth}),
                   .topk_weights = Tensor::Cuda(&weight, DType::kF32, {1, 1}),
                   .topk_ids = Tensor::Cuda(&id, DType::kI32, {1, 1}),
                   .out = Tensor::Cuda(x.data(), DType::kF32, {1, kWidth})},
                  {.stream = stream.handle()})
        .status();
  }

  absl::Status Finish() {
    stream.Synchronize();
    return client.Check();
  }

  absl::Status Replay(const std::shared_ptr<MockGraph>& graph) {
    stream.Replay(graph);
    return Finish();
  }

  std::shared_ptr<MockGraph> CaptureScale(std::vector<float>& values, float scale) {
    return stream.Capture([&] { EXPECT_OK(Scale(values, scale, stream)); });
  }

  // Holds the stream until the result is destroyed.
  std::promise<void> Hold() {
    std::promise<void> hold;
    stream.Enqueue([released = hold.get_future().share()] { released.wait(); });
    return hold;
  }

  std::vector<float> x = std::vector<float>(kWidth, 1);
  const std::vector<uint16_t> ones = std::vector<uint16_t>(kWidth, 0x3f80);
  const float weight = 1;
  int32_t id = 1;
  const Modules modules;
  const std::string address = "unix:" + (modules.path() / "socket").string();
  Daemon daemon;
  MockStream stream;
  Client client;
};

}  // namespace expertd::test

#endif  // EXPERTD_TESTS_ORDERED_ORDERED_FIXTURE_H_
