#include "service/scheduler/step_trials.h"

#include <algorithm>
#include <utility>

namespace expertd::service {
namespace {

// A trial takes about four passes to lose, and timing apart about four.
constexpr int64_t kPassesBetweenTrials = 400;

// A frontend's lead starts high enough to outlast the passes in which it falls into step. At its
// highest it outlasts a few prefills, which make a pass slow either way.
constexpr int kFirstLead = 3;
constexpr int kHighestLead = 16;

}  // namespace

void StepTrials::Frontend::Become(Role next) {
  if (role == Role::kInStep) pace_apart = {};
  mixed_pass |= (role == Role::kInStep) != (next == Role::kInStep);
  role = next;
  lead = kFirstLead;
}

bool StepTrials::Frontend::IsActive(Clock::duration pace, Clock::time_point now) const {
  return now - seen <= 2 * latest.calls * pace;
}

bool StepTrials::InStep(uint64_t client) const {
  const auto found = frontends_.find(client);
  return found != frontends_.end() && found->second.role == Role::kInStep;
}

void StepTrials::AddPass(uint64_t client, const Pass& pass, Clock::time_point now) {
  if (!frontends_.contains(client)) load_changed_ = true;
  Frontend& frontend = frontends_[client];
  frontend.latest = pass;
  frontend.seen = now;
  frontend.tokens.Add(pass.tokens);
  const bool outgrown = HasOutgrownTrial(frontend);
  load_changed_ |= outgrown;
  if (running_ && (outgrown || now >= next_trial_)) End();
  if (std::exchange(frontend.mixed_pass, false)) return;

  if (frontend.role == Role::kInStep) {
    const bool faster = pass.pace < frontend.pace_apart.value() * 98 / 100;
    frontend.lead = std::min(frontend.lead + (faster ? 1 : -1), kHighestLead);
    // After such a lead, only another load can make it lose.
    if (frontend.lead == kHighestLead) load_changed_ = true;
    if (frontend.lead > 0) return;
    return load_changed_ ? End() : LeaveOutSlowest(now);
  }
  // It has been idle, and may have come back with other work.
  if (pass.pace > 4 * frontend.pace_apart.value()) frontend.pace_apart = {};
  frontend.pace_apart.Add(pass.pace);
  if (running_ && CountInStep(now) < 2) {
    load_changed_ = true;
    End();
  } else if (!running_) {
    if (load_changed_ || now >= next_trial_) Begin(pass.pace, now);
  } else if (frontend.role == Role::kApart && frontend.pace_apart.value() <= slowest_pace_) {
    frontend.Become(Role::kInStep);
  }
}

// Larger calls gain more in step. Ending a trial that wins is the costlier mistake, so that takes
// the larger change.
bool StepTrials::HasOutgrownTrial(const Frontend& frontend) const {
  const int64_t then = frontend.tokens_at_trial, now = frontend.tokens.value();
  if (then == 0) return false;
  return running_ ? frontend.role == Role::kInStep && 8 * now <= then : now >= 2 * then;
}

int64_t StepTrials::CountInStep(Clock::time_point now) const {
  return std::ranges::count_if(frontends_, [&](const auto& entry) {
    const Frontend& frontend = entry.second;
    return frontend.role == Role::kInStep && frontend.IsActive(frontend.latest.pace, now);
  });
}

void StepTrials::Begin(Clock::duration latest_pace, Clock::time_point now) {
  const auto is_timed = [&](const Frontend& frontend) {
    return frontend.IsActive(latest_pace, now) && !frontend.pace_apart.empty();
  };
  Clock::duration fastest = Clock::duration::max();
  for (const auto& [client, frontend] : frontends_) {
    if (!is_timed(frontend)) continue;
    // The others' paces may be from before this one came.
    if (!frontend.pace_apart.settled()) return;
    fastest = std::min(fastest, frontend.pace_apart.value());
  }
  slowest_pace_ = fastest * 3 / 2;
  const auto is_fast = [&](const Frontend& frontend) {
    return is_timed(frontend) && frontend.pace_apart.value() <= slowest_pace_;
  };
  if (std::ranges::count_if(frontends_, is_fast, &Frontends::value_type::second) < 2) return;

  int64_t most_calls = 0;
  for (auto& [client, frontend] : frontends_) {
    frontend.tokens_at_trial = is_timed(frontend) ? frontend.tokens.value() : 0;
    if (is_fast(frontend)) most_calls = std::max(most_calls, frontend.latest.calls);
    if (is_timed(frontend)) {
      frontend.Become(is_fast(frontend) ? Role::kInStep : Role::kLeftOut);
    } else {
      frontend.pace_apart = {};  // It is timed anew when it is back, and may join then.
    }
  }
  running_ = true;
  load_changed_ = false;
  next_trial_ = now + kPassesBetweenTrials * most_calls * fastest;
}

void StepTrials::LeaveOutSlowest(Clock::time_point now) {
  Clock::duration slowest{};
  for (const auto& [client, frontend] : frontends_) {
    if (frontend.role == Role::kInStep) slowest = std::max(slowest, frontend.pace_apart.value());
  }
  slowest_pace_ = slowest * 9 / 10;
  for (auto& [client, frontend] : frontends_) {
    if (frontend.role != Role::kInStep) continue;
    if (frontend.pace_apart.value() > slowest_pace_) {
      frontend.Become(Role::kLeftOut);
    } else {
      frontend.lead = kFirstLead;
    }
  }
  if (CountInStep(now) < 2) End();
}

void StepTrials::End() {
  running_ = false;
  for (auto& [client, frontend] : frontends_) {
    frontend.Become(Role::kApart);
    frontend.pace_apart = {};
  }
}

}  // namespace expertd::service
