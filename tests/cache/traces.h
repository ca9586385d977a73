// Traces of routing, and what a cache of experts does on one. For the tests and the benchmark.

#ifndef EXPERTD_TESTS_CACHE_TRACES_H_
#define EXPERTD_TESTS_CACHE_TRACES_H_

#include <cstdint>
#include <vector>

#include "service/cache/policy.h"

namespace expertd::test {

using Picks = std::vector<int32_t>;  // Of one call: [tokens, K].
using Pass = std::vector<Picks>;     // A call for each layer.

struct Trace {
  int32_t experts = 0;  // In each layer.
  std::vector<Pass> passes;

  int32_t layers() const { return passes.front().size(); }
  int32_t Slots(double share) const { return share * layers() * experts; }
  // The first quarter of the passes fills a cache, and is not counted.
  size_t warm_up() const { return passes.size() / 4; }
};

// One stream's tokens. An expert's logit is the sum of normal variables of these sizes.
struct Routing {
  int32_t layers = 16;
  int32_t experts = 128;
  int32_t top_k = 8;
  int32_t tokens = 2400;
  double lasting = 0.8;       // Stays for a whole topic.
  double drift = 1;           // Changes slowly.
  double noise = 1;           // Is new for each token.
  double persistence = 0.95;  // The drift's correlation from one token to the next.
  int32_t topic_tokens = 0;   // 0 for one topic.
  uint32_t seed = 0;
};

Trace Generate(const Routing& routing);

// Cuts one stream into stretches that are decoded in one batch. With `unrelated`, each stretch's
// experts are numbered anew at random, so that the streams share no favourites.
Trace SideBySide(const Trace& trace, int32_t streams, bool unrelated);

// After the warm-up. An expert counts once in a call, however many tokens pick it.
struct Counts {
  int64_t needed = 0;
  int64_t misses = 0;
  int64_t fetches = 0;
};

// One call, whose fetches land and whose slots are released at once.
void Play(service::CachePolicy& policy, int32_t layer, const Picks& picks, Counts& counts);

Counts ReplayPolicy(const Trace& trace, int32_t slots);
Counts ReplayLru(const Trace& trace, int32_t slots);
// Holds the experts that the warm-up needed most often.
Counts ReplayHotSet(const Trace& trace, int32_t slots);
// Belady's rule, with misses that need not be admitted: no policy misses less on the whole trace.
Counts ReplayOptimum(const Trace& trace, int32_t slots);

}  // namespace expertd::test

#endif  // EXPERTD_TESTS_CACHE_TRACES_H_
