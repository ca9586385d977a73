#include "service/engine/cost.h"

#include <algorithm>

#include "kernels/ops/weight_format.h"

namespace expertd::service {
namespace {

// For each thread of a CPU, or each multiprocessor of a GPU.
constexpr double kCpuMultiplyAddsPerSecond = 4e9, kGpuMultiplyAddsPerSecond = 1e11;
constexpr double kCpuBytesPerSecond = 2e9, kGpuBytesPerSecond = 4e9;
constexpr double kStagedBytesPerSecond = 1e10;
// Cached experts may all fall to the CPU, which is taken to have so few threads.
constexpr double kCachedMultiplyAddsPerSecond = 4 * kCpuMultiplyAddsPerSecond;

}  // namespace

SlowestTime TimeOf(const ops::Step& step, const Device& device) {
  const auto* const moe = step.experts();
  const double each = device.is_host() ? kCpuMultiplyAddsPerSecond : kGpuMultiplyAddsPerSecond;
  const double rate =
      step.cached() ? kCachedMultiplyAddsPerSecond : each * device.info().compute_units;
  const Seconds arithmetic(step.multiply_adds() / rate);
  if (moe == nullptr) return {arithmetic};
  const int64_t picked =
      std::min(moe->spec.experts, step.tokens() * moe->segment.topk_ids.shape[1]);
  const uint64_t weights = ops::ExpertsBytes(moe->spec) / moe->spec.experts * picked;
  return {arithmetic, TimeToMove(weights, /*staged=*/moe->cached(), device)};
}

Seconds TimeToMove(uint64_t bytes, bool staged, const Device& device) {
  const double rate =
      (device.is_host() ? kCpuBytesPerSecond : kGpuBytesPerSecond) * device.info().compute_units;
  return Seconds(bytes / (staged ? std::min(rate, kStagedBytesPerSecond) : rate));
}

Seconds TimeOf(const Jobs& jobs, const Device& device) {
  const JobCost& first = jobs[0].job->cost();
  if (jobs.size() == 1) return first.slowest.own + first.slowest.experts;
  SlowestTime sum;
  for (const QueuedJob& queued : jobs) sum += queued.job->cost().slowest;
  return sum.own + std::min(sum.experts, TimeToMove(first.experts.bytes, /*staged=*/false, device));
}

}  // namespace expertd::service
