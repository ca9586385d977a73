#include "service/scheduler/scheduler.h"

#include <algorithm>
#include <utility>

namespace expertd::service {
namespace {

constexpr Clock::time_point kNever = Clock::time_point::max();
constexpr std::chrono::seconds kForgetAfter{60};

}  // namespace

bool Scheduler::IsPredicted(const JobCost& cost) const {
  return cost.client != 0 && cost.experts.handle != nullptr && !IsLong(cost);
}

bool Scheduler::Merges(const JobCost& cost) const {
  return options_.enabled && cost.mergeable && cost.experts.handle != nullptr && !IsLong(cost);
}

void Scheduler::Add(QueuedJob queued, Clock::time_point earliest) {
  const JobCost& cost = queued.job->cost();
  CallPredictor* predictor = nullptr;
  if (IsPredicted(cost)) {
    if (!predictors_.contains(cost.client)) ForgetIdleClients(queued.arrived);
    predictor = &predictors_[cost.client];
    predictor->Arrive(cost, earliest, queued.arrived);
  }
  waiting_.push_back({std::move(queued), predictor});
  stands_until_ = {};
}

void Scheduler::ForgetIdleClients(Clock::time_point now) {
  std::erase_if(predictors_, [&](const auto& entry) {
    const bool idle = entry.second.IdleSince(now - kForgetAfter);
    if (idle) trials_.Forget(entry.first);
    return idle;
  });
}

void Scheduler::FindCompany(Clock::time_point now) {
  awaited_.clear();
  company_.clear();
  rear_ = nullptr;
  stands_until_ = kNever;
  if (predictors_.empty()) return;
  Clock::time_point limit = now + options_.max_wait;
  for (const Waiting& waiting : waiting_) {
    if (waiting.deadline > now) limit = std::min(limit, waiting.deadline);
  }
  stands_until_ = limit;
  for (const auto& [client, predictor] : predictors_) {
    if (!predictor.regular()) continue;
    if (!predictor.waiting()) {
      const std::optional<Clock::time_point> until = predictor.AwaitedUntil(now, limit);
      if (!until) continue;
      stands_until_ = std::min(stands_until_, *until);
      awaited_.push_back(&predictor);
    }
    if (Merges(predictor.cost()) && trials_.InStep(client)) company_.push_back(&predictor);
  }
  if (company_.size() < 2) company_.clear();
  FindRear();
}

void Scheduler::FindRear() {
  absl::InlinedVector<Place, EXPERTD_MAX_SEGMENTS> places;
  absl::InlinedVector<const CallPredictor*, EXPERTD_MAX_SEGMENTS> one_at_each;
  for (const CallPredictor* predictor : company_) {
    if (std::ranges::count(places, predictor->place()) > 0) continue;
    places.push_back(predictor->place());
    one_at_each.push_back(predictor);
  }
  if (places.size() < 2) return;
  std::optional<int64_t> least;
  for (const CallPredictor* predictor : one_at_each) {
    const std::optional<int64_t> distance = predictor->DistanceTo(places);
    if (!distance || (least && *least <= *distance)) continue;
    least = distance;
    rear_ = predictor->place();
  }
}

bool Scheduler::IsHeld(const Waiting& waiting, Clock::time_point now) const {
  const JobCost& cost = waiting.cost();
  if (IsLong(cost)) {
    if (long_running_ == 0 && now >= long_resumes_) return false;
    const auto is_other = [&](const JobCost& other) {
      return !IsLong(other) && (other.client == 0 || other.client != cost.client);
    };
    return std::ranges::any_of(waiting_, is_other, &Waiting::cost) ||
           std::ranges::any_of(awaited_, is_other, &CallPredictor::cost);
  }
  if (now >= waiting.deadline || options_.max_wait == Clock::duration::zero() ||
      std::ranges::count(company_, waiting.predictor) == 0) {
    return false;
  }
  const Place place = cost.experts.handle;
  if (rear_ != nullptr && rear_ != place) return true;
  int64_t here = 0, coming = 0;
  for (const CallPredictor* predictor : company_) {
    if (predictor->place() == place) ++(predictor->waiting() ? here : coming);
  }
  return coming > 0 && here < EXPERTD_MAX_SEGMENTS;
}

Jobs Scheduler::Next(Clock::time_point now, bool idle) {
  if (waiting_.empty() || now < stands_until_) return {};
  FindCompany(now);
  const auto first =
      std::ranges::find_if(waiting_, [&](const Waiting& waiting) { return !IsHeld(waiting, now); });
  const bool found = first != waiting_.end();
  for (auto passed = waiting_.begin(); passed != first && (found || idle); ++passed) {
    if (IsLong(passed->cost())) continue;  // It waits until the short ones have had their turn.
    passed->deadline = std::min(passed->deadline, now + options_.max_wait);
  }
  if (found) return Take(first);
  if (now < long_resumes_) stands_until_ = std::min(stands_until_, long_resumes_);
  return {};
}

Jobs Scheduler::Take(std::vector<Waiting>::iterator first) {
  const JobCost cost = first->cost();
  if (IsLong(cost)) ++long_running_;
  Jobs batch;
  const auto take = [&](Waiting& waiting) {
    if (waiting.predictor != nullptr) waiting.predictor->Launch();
    batch.push_back(std::move(waiting.queued));
  };
  take(*first);
  for (Waiting& other : waiting_) {
    if (!Merges(cost) || batch.size() == EXPERTD_MAX_SEGMENTS) break;
    if (other.queued.job != nullptr && Merges(other.cost()) &&
        other.cost().experts.handle == cost.experts.handle &&
        other.cost().experts.merge_class == cost.experts.merge_class) {
      take(other);
    }
  }
  std::erase_if(waiting_, [](const Waiting& waiting) { return waiting.queued.job == nullptr; });
  stands_until_ = {};
  return batch;
}

void Scheduler::Finish(const Jobs& batch, std::optional<Clock::duration> took,
                       Clock::time_point now) {
  stands_until_ = {};
  const JobCost& first = batch.front().job->cost();
  if (IsLong(first)) {
    --long_running_;
    if (took) long_resumes_ = now + *took;
    return;
  }
  for (const QueuedJob& queued : batch) {
    const JobCost& cost = queued.job->cost();
    if (!IsPredicted(cost)) continue;
    const std::optional<Pass> pass =
        predictors_.at(cost.client).Finish(now, took.value_or(Clock::duration::zero()));
    if (pass && Merges(cost)) trials_.AddPass(cost.client, *pass, now);
  }
}

}  // namespace expertd::service
