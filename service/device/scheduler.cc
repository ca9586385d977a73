#include "service/device/scheduler.h"

#include <algorithm>
#include <utility>

namespace expertd::service {
namespace {

constexpr Clock::time_point kNever = Clock::time_point::max();
constexpr std::chrono::seconds kForgetAfter{60};

}  // namespace

bool Scheduler::IsWalk(const Demand& demand) const {
  return demand.client != 0 && demand.experts.handle != nullptr && !IsLong(demand);
}

bool Scheduler::Merges(const Demand& demand) const {
  return options_.enabled && demand.mergeable && demand.experts.handle != nullptr &&
         !IsLong(demand);
}

void Scheduler::Add(QueuedJob queued, Clock::time_point earliest) {
  const Demand& demand = queued.job->demand();
  Walker* walker = nullptr;
  if (IsWalk(demand)) {
    if (!walkers_.contains(demand.client)) {
      std::erase_if(walkers_, [&](const auto& entry) {
        return entry.second.IdleSince(queued.arrived - kForgetAfter);
      });
    }
    walker = &walkers_[demand.client];
    walker->Arrive(demand, earliest, queued.arrived);
  }
  waiting_.push_back({std::move(queued), walker});
  stands_until_ = {};
}

void Scheduler::Survey(Clock::time_point now) {
  awaited_.clear();
  company_.clear();
  rear_ = nullptr;
  stands_until_ = kNever;
  if (walkers_.empty()) return;
  Clock::time_point limit = now + options_.max_wait;
  for (const Waiting& waiting : waiting_) {
    if (waiting.deadline > now) limit = std::min(limit, waiting.deadline);
  }
  stands_until_ = limit;
  for (const auto& [client, walker] : walkers_) {
    if (!walker.regular()) continue;
    if (!walker.waiting()) {
      const std::optional<Clock::time_point> until = walker.AwaitedUntil(now, limit);
      if (!until) continue;
      stands_until_ = std::min(stands_until_, *until);
      awaited_.push_back(&walker);
    }
    if (Merges(walker.demand())) company_.push_back(&walker);
  }
  KeepThoseWhoGain();
  FindRear();
}

// In step, a layer takes the longest gap plus the merged batch. Out of step, gaps overlap with the
// others' calls, and it takes the sum of the calls, or for a light load one's own gap and call.
void Scheduler::KeepThoseWhoGain() {
  if (company_.size() < 2) return company_.clear();
  std::ranges::stable_sort(company_, {}, &Walker::mean_gap);
  const Walker& fastest = *company_.front();
  size_t kept = 0;
  int64_t tokens = 0;
  Clock::duration one_by_one{};
  for (size_t count = 1; count <= company_.size(); ++count) {
    const Walker& slowest = *company_[count - 1];
    tokens += slowest.demand().tokens;
    one_by_one += slowest.alone();
    if (count == 1) continue;
    const int64_t batches = CeilDiv(count, EXPERTD_MAX_SEGMENTS);
    const Clock::duration in_step =
        slowest.mean_gap() + batches * times_.Hope(fastest.demand().experts, tokens / batches);
    const Clock::duration apart = std::max(one_by_one, fastest.mean_gap() + fastest.alone());
    if (in_step < apart * 9 / 10) kept = count;
  }
  company_.resize(kept);
}

void Scheduler::FindRear() {
  absl::InlinedVector<Place, EXPERTD_MAX_SEGMENTS> places;
  absl::InlinedVector<const Walker*, EXPERTD_MAX_SEGMENTS> one_at_each;
  for (const Walker* walker : company_) {
    if (std::ranges::count(places, walker->place()) > 0) continue;
    places.push_back(walker->place());
    one_at_each.push_back(walker);
  }
  if (places.size() < 2) return;
  std::optional<int64_t> least;
  for (const Walker* walker : one_at_each) {
    const std::optional<int64_t> distance = walker->DistanceTo(places);
    if (!distance || (least && *least <= *distance)) continue;
    least = distance;
    rear_ = walker->place();
  }
}

bool Scheduler::IsHeld(const Waiting& waiting, Clock::time_point now) const {
  const Demand& demand = waiting.demand();
  if (IsLong(demand)) {
    if (long_running_ == 0 && now >= long_resumes_) return false;
    const auto is_other = [&](const Demand& other) {
      return !IsLong(other) && (other.client == 0 || other.client != demand.client);
    };
    return std::ranges::any_of(waiting_, is_other, &Waiting::demand) ||
           std::ranges::any_of(awaited_, is_other, &Walker::demand);
  }
  if (now >= waiting.deadline || options_.max_wait == Clock::duration::zero() ||
      std::ranges::count(company_, waiting.walker) == 0) {
    return false;
  }
  const Place place = demand.experts.handle;
  if (rear_ != nullptr && rear_ != place) return true;
  int64_t here = 0, coming = 0;
  for (const Walker* walker : company_) {
    if (walker->place() == place) ++(walker->waiting() ? here : coming);
  }
  return coming > 0 && here < EXPERTD_MAX_SEGMENTS;
}

Jobs Scheduler::Next(Clock::time_point now, bool idle) {
  if (waiting_.empty() || now < stands_until_) return {};
  Survey(now);
  const auto first =
      std::ranges::find_if(waiting_, [&](const Waiting& waiting) { return !IsHeld(waiting, now); });
  const bool found = first != waiting_.end();
  for (auto passed = waiting_.begin(); passed != first && (found || idle); ++passed) {
    if (IsLong(passed->demand())) continue;  // It waits until the short ones have had their turn.
    passed->deadline = std::min(passed->deadline, now + options_.max_wait);
  }
  if (found) return Take(first);
  if (now < long_resumes_) stands_until_ = std::min(stands_until_, long_resumes_);
  return {};
}

Jobs Scheduler::Take(std::vector<Waiting>::iterator first) {
  const Demand demand = first->demand();
  if (IsLong(demand)) ++long_running_;
  Jobs batch;
  const auto take = [&](Waiting& waiting) {
    if (waiting.walker != nullptr) waiting.walker->Launch();
    batch.push_back(std::move(waiting.queued));
  };
  take(*first);
  for (Waiting& other : waiting_) {
    if (!Merges(demand) || batch.size() == EXPERTD_MAX_SEGMENTS) break;
    if (other.queued.job != nullptr && Merges(other.demand()) &&
        other.demand().experts.handle == demand.experts.handle &&
        other.demand().experts.merge_class == demand.experts.merge_class) {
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
  const Demand& first = batch.front().job->demand();
  if (IsLong(first)) {
    --long_running_;
    if (took) long_resumes_ = now + *took;
    return;
  }
  if (first.experts.handle == nullptr) return;
  int64_t tokens = 0;
  for (const QueuedJob& queued : batch) tokens += queued.job->demand().tokens;
  if (took) times_.Observe(first.experts, tokens, *took);
  for (const QueuedJob& queued : batch) {
    const Demand& demand = queued.job->demand();
    if (!IsWalk(demand)) continue;
    walkers_.at(demand.client).Finish(now, times_.Estimate(demand.experts, demand.tokens));
  }
}

}  // namespace expertd::service
