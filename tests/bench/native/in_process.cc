// bench_in_process DEVICE: the call that `expertctl bench` makes for one token of TopkSoftmax, with
// the kernel linked in. It launches and waits, and prints the p50 and the p99 in microseconds.

#include <algorithm>
#include <chrono>
#include <iostream>
#include <random>
#include <vector>

#include "kernels/layer/module.h"
#include "kernels/ops/step.h"
#include "kernels/ops/tensor.h"
#include "service/base/status.h"
#include "service/device/device.h"

namespace expertd::service {
namespace {

constexpr int64_t kExperts = 128;
constexpr int64_t kTopK = 8;
constexpr size_t kCalls = 20'000;

absl::Status Run(const std::string& name) {
  EXPERTD_ASSIGN_OR_RETURN(const auto device, Device::Open(DefaultModuleDirectory(), name));
  EXPERTD_ASSIGN_OR_RETURN(const Buffer memory, device->Allocate(1024));
  const ops::Step step(
      ExpertdRouteArgs{.logits = ops::DenseView(memory.data(), EXPERTD_F32, {1, kExperts}),
                       .topk_weights = ops::DenseView(memory.data() + 512, EXPERTD_F32, {1, kTopK}),
                       .topk_ids = ops::DenseView(memory.data() + 544, EXPERTD_I32, {1, kTopK}),
                       .scale = 1,
                       .renormalize = true});
  EXPERTD_ASSIGN_OR_RETURN(const KernelChoice choice, device->ChooseKernel(step.op(), step.args()));
  EXPERTD_ASSIGN_OR_RETURN(const Buffer scratch, device->Allocate(choice.scratch_bytes));
  EXPERTD_ASSIGN_OR_RETURN(Stream stream, device->CreateStream());

  std::mt19937 random(kExperts);  // NOLINT(bugprone-random-generator-seed)
  std::vector<float> logits(kExperts);
  for (float& logit : logits) logit = std::normal_distribution<float>()(random);
  EXPERTD_RETURN_IF_ERROR(stream.Copy(memory.data(), logits.data(), kExperts * sizeof(float)));

  std::vector<double> times(kCalls);
  for (double& time : times) {
    const auto began = std::chrono::steady_clock::now();
    EXPERTD_RETURN_IF_ERROR(stream.Launch(*choice.kernel, step.args(), scratch.data()));
    EXPERTD_ASSIGN_OR_RETURN(const uint64_t token, stream.Record());
    // A longer wait would yield, and end later.
    for (bool done = false; !done;) {
      EXPERTD_ASSIGN_OR_RETURN(done, stream.Wait(token, std::chrono::seconds(device->is_host())));
    }
    time =
        std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - began).count();
  }
  std::ranges::sort(times);
  std::cout << times[kCalls / 2] << ' ' << times[kCalls * 99 / 100] << '\n';
  return absl::OkStatus();
}

}  // namespace
}  // namespace expertd::service

int main(int argc, char** argv) {
  const absl::Status status = expertd::service::Run(argc > 1 ? argv[1] : "cpu");
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
