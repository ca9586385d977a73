#include "service/cache/split.h"

#include <algorithm>

namespace expertd::service {
namespace {

// Guesses, which the first measurements replace.
constexpr double kFirstBytesPerSecond = 25e9, kFirstTokensPerRead = 24;
// What starting and joining the CPU's threads takes, however little they do.
constexpr double kCpuOverheadSeconds = 8e-6;
// An estimate is the mean of about so many measurements, stalls included. But one stall counts for
// no more than kLongestStall times the estimate, or else for the time slice that a worker loses on
// a busy core. So only frequent ones change the split.
constexpr double kRemembered = 64, kLongestStall = 16, kTimeSliceSeconds = 4e-3;
// Rare but long stalls, such as a CPU quota's, thus escape the estimate. So the CPU has an account:
// it earns the time that it saves, up to kMostCredit seconds, and pays for being late, at most half
// of that at once. In debt it gets no work. It also earns kAllowance of the link's time, which is
// therefore about the most by which the split can be slower than fetching everything.
constexpr double kMostCredit = 0.25, kAllowance = 0.04;
// The largest ratio between two estimates of the same work in different circumstances.
constexpr double kMostApart = 2;

bool IsLone(std::span<const int32_t> tokens) { return tokens.size() == 1 && tokens[0] == 1; }

}  // namespace

void Split::Estimate::Correct(double measured_over_predicted, double share) {
  samples = std::min(samples + share, kRemembered);
  const double ratio =
      std::min(measured_over_predicted, std::max(kLongestStall, kTimeSliceSeconds / seconds));
  seconds *= 1 + share / std::max(samples, 1.0) * (ratio - 1);
}

// A side that gets no work is not measured. So it looks a little faster each time, until it is
// tried again: soon if little is known of it, and else after about a thousand calls.
void Split::Estimate::Fade() { seconds *= 1 - 1 / (16 * (1 + samples)); }

void Split::Estimate::KeepAbove(const Estimate& less) {
  seconds =
      samples == 0 ? less.seconds : std::clamp(seconds, less.seconds, less.seconds * kMostApart);
}

// One that has never been measured is taken to be at its best, so that it is tried.
void Split::Estimate::KeepBelow(const Estimate& more) {
  seconds = std::clamp(samples == 0 ? 0 : seconds, more.seconds / kMostApart, more.seconds);
}

Split::Split(uint64_t image_bytes)
    : fetch_{image_bytes / kFirstBytesPerSecond}, fetch_alone_(fetch_), credit_(kMostCredit) {
  for (size_t knot = 0; knot < kKnots.size(); ++knot)
    cpu_[knot].seconds = fetch_.seconds * (0.5 + kKnots[knot] / kFirstTokensPerRead);
  lone_ = cpu_[0];
}

void Split::AddWeights(int32_t tokens, KnotWeights& weights) {
  const size_t above = std::ranges::upper_bound(kKnots, tokens) - kKnots.begin();
  if (above == kKnots.size()) {
    weights.back() += static_cast<double>(tokens) / kKnots.back();
    return;
  }
  const double part =
      static_cast<double>(tokens - kKnots[above - 1]) / (kKnots[above] - kKnots[above - 1]);
  weights[above - 1] += 1 - part;
  weights[above] += part;
}

double Split::SecondsOf(const KnotWeights& weights) const {
  double seconds = kCpuOverheadSeconds;
  for (size_t knot = 0; knot < kKnots.size(); ++knot) seconds += weights[knot] * cpu_[knot].seconds;
  return seconds;
}

double Split::CpuSeconds(std::span<const int32_t> tokens) const {
  if (IsLone(tokens)) return lone_.seconds;
  KnotWeights weights = {};
  for (const int32_t each : tokens) AddWeights(each, weights);
  return tokens.empty() ? 0 : SecondsOf(weights);
}

Split::Choice Split::Choose(std::span<const int32_t> tokens, size_t under_way, Backlog backlog) {
  if (tokens.empty()) return {0, 0};
  const auto link = [&](size_t fetched, const Estimate& each) {
    return fetched == 0 ? 0
                        : backlog.link + (fetched - std::min(fetched, under_way)) * each.seconds;
  };
  cpu_idle_ = backlog.cpu == 0;
  Choice best = {tokens.size(), link(tokens.size(), cpu_idle_ ? fetch_alone_ : fetch_)};
  const double link_alone = best.seconds;
  credit_ += kAllowance * link_alone;
  if (credit_ < 0) return best;
  KnotWeights weights = {};
  for (size_t fetched = tokens.size(); fetched-- > 0;) {
    AddWeights(tokens[fetched], weights);
    const double cpu = IsLone(tokens.subspan(fetched)) ? lone_.seconds : SecondsOf(weights);
    const double seconds = std::max(link(fetched, fetch_), backlog.cpu + cpu);
    if (seconds < best.seconds) best = {fetched, seconds};
  }
  credit_ = std::min(credit_ + link_alone - best.seconds, kMostCredit);
  cpu_idle_ &= best.fetched == tokens.size();
  // With one miss, the slower side has rightly nothing to do.
  if (tokens.size() == 1) return best;
  if (best.fetched == 0) fetch_.Fade();
  if (best.fetched < tokens.size()) return best;
  if (tokens.back() == 1) {
    lone_.Fade();
  } else {
    weights = {};
    AddWeights(tokens.back(), weights);
    for (size_t knot = 0; knot < kKnots.size(); ++knot) {
      if (weights[knot] > 0) cpu_[knot].Fade();
    }
  }
  return best;
}

void Split::NoteFetches(size_t experts, double seconds) {
  if (cpu_idle_) {
    fetch_alone_.Correct(seconds / (experts * fetch_alone_.seconds), 1);
    fetch_.Fade();
    fetch_.KeepAbove(fetch_alone_);
  } else {
    fetch_.Correct(seconds / (experts * fetch_.seconds), 1);
    fetch_alone_.KeepBelow(fetch_);
  }
}

void Split::NoteCpu(std::span<const int32_t> tokens, double seconds) {
  credit_ -= std::clamp(seconds - CpuSeconds(tokens), 0.0, kMostCredit / 2);
  if (IsLone(tokens)) {
    lone_.Correct(seconds / lone_.seconds, 1);
    return cpu_[0].KeepBelow(lone_);
  }
  KnotWeights weights = {};
  for (const int32_t each : tokens) AddWeights(each, weights);
  const double predicted = SecondsOf(weights) - kCpuOverheadSeconds;
  const double measured = std::max(seconds - kCpuOverheadSeconds, seconds / 2);
  for (size_t knot = 0; knot < kKnots.size(); ++knot)
    cpu_[knot].Correct(measured / predicted, weights[knot] * cpu_[knot].seconds / predicted);
  lone_.KeepAbove(cpu_[0]);
}

}  // namespace expertd::service
