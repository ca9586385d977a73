#include "service/scheduler/batch_times.h"

#include <cmath>
#include <iterator>

namespace expertd::service {
namespace {

constexpr size_t kMaxShapes = 256;
constexpr uint64_t kFreshFor = 4096;  // A measurement is old after so many later ones.

int SizeClass(int64_t tokens) { return static_cast<int>(4 * std::log2(tokens)); }

double Touched(const ExpertsUse& experts, int64_t tokens) {
  const double missed = 1 - std::min(1.0, static_cast<double>(experts.k) / experts.count);
  return experts.count * (1 - std::pow(missed, tokens));
}

Clock::duration Ticks(double count) { return Clock::duration(static_cast<Clock::rep>(count)); }

}  // namespace

void BatchTimes::Observe(const ExpertsUse& experts, int64_t tokens, Clock::duration took) {
  if (shapes_.size() > kMaxShapes) shapes_.clear();
  Rate& rate = shapes_[{experts.bytes, experts.count, experts.k}][SizeClass(tokens)];
  if (observations_ - rate.seen > kFreshFor) rate = {};
  rate.per_expert.Add(took.count() / Touched(experts, tokens));
  rate.seen = ++observations_;
}

const BatchTimes::Rates* BatchTimes::Find(const ExpertsUse& experts) const {
  const auto shape = shapes_.find({experts.bytes, experts.count, experts.k});
  return shape == shapes_.end() ? nullptr : &shape->second;
}

Clock::duration BatchTimes::Estimate(const ExpertsUse& experts, int64_t tokens) const {
  const Rates* const rates = Find(experts);
  if (rates == nullptr) return {};
  auto nearest = rates->upper_bound(SizeClass(tokens));
  if (nearest != rates->begin()) --nearest;
  return Ticks(nearest->second.per_expert.value() * Touched(experts, tokens));
}

Clock::duration BatchTimes::OptimisticEstimate(const ExpertsUse& experts, int64_t tokens) const {
  const Rates* const rates = Find(experts);
  if (rates == nullptr) return {};
  auto nearest = rates->upper_bound(SizeClass(tokens));
  if (nearest != rates->begin()) --nearest;
  while (nearest != rates->begin() && (!nearest->second.per_expert.settled() ||
                                       observations_ - nearest->second.seen > kFreshFor)) {
    --nearest;
  }
  return Ticks(nearest->second.per_expert.value() * Touched(experts, tokens));
}

}  // namespace expertd::service
