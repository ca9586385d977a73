#include "tests/cache/traces.h"

#include <algorithm>
#include <cmath>
#include <list>
#include <numeric>
#include <random>
#include <set>
#include <utility>

namespace expertd::test {
namespace {

using service::CachePolicy;

struct Call {
  std::vector<int32_t> experts;  // Distinct, and numbered through all layers.
  bool counted = false;
};

std::vector<Call> CallsOf(const Trace& trace) {
  std::vector<Call> calls;
  for (size_t pass = 0; pass < trace.passes.size(); ++pass) {
    for (int32_t layer = 0; layer < trace.layers(); ++layer) {
      Call& call = calls.emplace_back(Call{.counted = pass >= trace.warm_up()});
      std::vector<bool> seen(trace.experts);
      for (const int32_t expert : trace.passes[pass][layer]) {
        if (!seen[expert]) call.experts.push_back(layer * trace.experts + expert);
        seen[expert] = true;
      }
    }
  }
  return calls;
}

// The indices of the `count` greatest values.
std::vector<int32_t> Greatest(const std::vector<double>& values, int32_t count) {
  std::vector<int32_t> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::partial_sort(order, order.begin() + count, std::greater(),
                            [&](int32_t index) { return values[index]; });
  return {order.begin(), order.begin() + count};
}

}  // namespace

Trace Generate(const Routing& routing) {
  std::mt19937 random(routing.seed);
  std::normal_distribution<double> normal;
  const double renewal = std::sqrt(1 - routing.persistence * routing.persistence);
  const int32_t topic = routing.topic_tokens == 0 ? routing.tokens : routing.topic_tokens;
  Trace trace{routing.experts, std::vector<Pass>(routing.tokens)};
  for (int32_t layer = 0; layer < routing.layers; ++layer) {
    std::vector<double> lasting(routing.experts), drift(routing.experts), logits(routing.experts);
    for (double& value : drift) value = normal(random);
    for (int32_t token = 0; token < routing.tokens; ++token) {
      for (int32_t expert = 0; expert < routing.experts; ++expert) {
        if (token % topic == 0) lasting[expert] = normal(random);
        drift[expert] = routing.persistence * drift[expert] + renewal * normal(random);
        logits[expert] = routing.lasting * lasting[expert] + routing.drift * drift[expert] +
                         routing.noise * normal(random);
      }
      trace.passes[token].push_back(Greatest(logits, routing.top_k));
    }
  }
  return trace;
}

Trace SideBySide(const Trace& trace, int32_t streams, bool unrelated) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): runs must be repeatable.
  const size_t length = trace.passes.size() / streams;
  Trace batch{trace.experts, std::vector<Pass>(length, Pass(trace.layers()))};
  std::vector<int32_t> renamed(trace.experts);
  std::iota(renamed.begin(), renamed.end(), 0);
  for (int32_t stream = 0; stream < streams; ++stream) {
    for (int32_t layer = 0; layer < trace.layers(); ++layer) {
      if (unrelated) std::ranges::shuffle(renamed, random);
      for (size_t pass = 0; pass < length; ++pass) {
        for (const int32_t expert : trace.passes[stream * length + pass][layer]) {
          batch.passes[pass][layer].push_back(renamed[expert]);
        }
      }
    }
  }
  return batch;
}

void Play(CachePolicy& policy, int32_t layer, const Picks& picks, Counts& counts) {
  std::vector<int32_t> pinned;
  for (auto [expert, tokens, slot] : policy.Acquire(layer, picks)) {
    ++counts.needed;
    if (slot == service::kNoSlot) {
      ++counts.misses;
      slot = policy.Admit(layer, expert);
      if (slot == service::kNoSlot) continue;
      ++counts.fetches;
      policy.Filled(slot);
    }
    pinned.push_back(slot);
  }
  for (const int32_t slot : pinned) policy.Release(slot);
}

Counts ReplayPolicy(const Trace& trace, int32_t slots) {
  CachePolicy policy({.layers = trace.layers(), .experts = trace.experts, .slots = slots});
  Counts counts;
  for (size_t pass = 0; pass < trace.passes.size(); ++pass) {
    if (pass == trace.warm_up()) counts = {};
    for (int32_t layer = 0; layer < trace.layers(); ++layer) {
      Play(policy, layer, trace.passes[pass][layer], counts);
    }
  }
  return counts;
}

Counts ReplayLru(const Trace& trace, int32_t slots) {
  std::list<int32_t> held;  // The oldest first.
  std::vector<std::list<int32_t>::iterator> place(trace.layers() * trace.experts, held.end());
  Counts counts;
  for (const Call& call : CallsOf(trace)) {
    for (const int32_t expert : call.experts) {
      const bool hit = place[expert] != held.end();
      if (hit) held.erase(place[expert]);
      place[expert] = held.insert(held.end(), expert);
      counts.needed += call.counted;
      counts.misses += call.counted && !hit;
    }
    for (; std::ssize(held) > slots; held.pop_front()) place[held.front()] = held.end();
  }
  counts.fetches = counts.misses;
  return counts;
}

Counts ReplayHotSet(const Trace& trace, int32_t slots) {
  std::vector<double> early(trace.layers() * trace.experts), late(early.size());
  Counts counts;
  for (const Call& call : CallsOf(trace)) {
    for (const int32_t expert : call.experts) ++(call.counted ? late : early)[expert];
    if (call.counted) counts.needed += std::ssize(call.experts);
  }
  counts.misses = counts.needed;
  for (const int32_t expert : Greatest(early, slots)) counts.misses -= late[expert];
  return counts;
}

Counts ReplayOptimum(const Trace& trace, int32_t slots) {
  const std::vector<Call> calls = CallsOf(trace);
  // For each expert, the calls that will need it, the soonest last. calls.size() stands for never.
  std::vector<std::vector<size_t>> uses(trace.layers() * trace.experts, {calls.size()});
  for (size_t index = calls.size(); index-- > 0;) {
    for (const int32_t expert : calls[index].experts) uses[expert].push_back(index);
  }
  std::set<std::pair<size_t, int32_t>> held;  // By next use.
  Counts counts;
  for (const Call& call : calls) {
    std::vector<int32_t> missed;
    for (const int32_t expert : call.experts) {
      if (held.erase({uses[expert].back(), expert}) == 0) missed.push_back(expert);
      uses[expert].pop_back();
      held.emplace(uses[expert].back(), expert);
    }
    while (std::ssize(held) > slots) held.erase(std::prev(held.end()));
    if (!call.counted) continue;
    counts.needed += std::ssize(call.experts);
    counts.misses += std::ssize(missed);
    for (const int32_t expert : missed) counts.fetches += held.count({uses[expert].back(), expert});
  }
  return counts;
}

}  // namespace expertd::test
