// The expert cache's policy beside LRU, a fixed hot set and the optimum, on generated traces and on
// the files that are named. tests/bench/cache_policy.py describes those.

#include <algorithm>
#include <cstdio>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <string>

#include "nlohmann/json.hpp"
#include "tests/cache/traces.h"

namespace expertd::test {
namespace {

constexpr int32_t kStreams = 8;

Trace ReadTrace(const std::filesystem::path& path) {
  constexpr int32_t kMostExperts = 4096;
  std::ifstream file(path);
  if (!file) throw std::runtime_error("it cannot be opened");
  Trace trace;
  for (std::string line; std::getline(file, line);) {
    if (line.empty()) continue;
    const Pass& pass = trace.passes.emplace_back(nlohmann::json::parse(line).at("layers"));
    const std::string token = "token " + std::to_string(trace.passes.size());
    if (std::ssize(pass) != trace.layers())
      throw std::runtime_error(token + " has another number of layers than the first");
    for (const Picks& picks : pass) {
      for (const int32_t expert : picks) {
        if (expert < 0 || expert >= kMostExperts)
          throw std::runtime_error(token + " picks expert " + std::to_string(expert));
        trace.experts = std::max(trace.experts, expert + 1);
      }
    }
  }
  if (trace.experts == 0 || std::ssize(trace.passes) < 4 * kStreams)
    throw std::runtime_error("it needs the picks of at least 32 tokens");
  return trace;
}

void CompareOn(const Trace& trace, const char* streams) {
  for (const double share : {0.1, 0.25, 0.5}) {
    const int32_t slots = trace.Slots(share);
    const std::clock_t began = std::clock();
    const Counts policy = ReplayPolicy(trace, slots);
    const double nanoseconds = 1e9 * (std::clock() - began) / CLOCKS_PER_SEC;
    const Counts lru = ReplayLru(trace, slots), optimum = ReplayOptimum(trace, slots);
    const auto percent = [&](int64_t count) { return 100.0 * count / policy.needed; };
    const double counted = 1 - 1.0 * trace.warm_up() / trace.passes.size();
    std::printf("%-12s%6.0f%% |%8.1f%8.1f%8.1f%8.1f |%8.1f%8.1f%8.1f |%6.0f\n", streams,
                100 * share, percent(policy.misses), percent(lru.misses),
                percent(ReplayHotSet(trace, slots).misses), percent(optimum.misses),
                percent(policy.fetches), percent(lru.fetches), percent(optimum.fetches),
                nanoseconds * counted / policy.needed);
  }
}

void Compare(const std::string& name, const Trace& trace) {
  std::printf("\n%s: %zu tokens, %d layers, %zu of %d experts\n", name.c_str(), trace.passes.size(),
              trace.layers(), trace.passes[0][0].size(), trace.experts);
  std::printf("%20s|%32s |%24s |\n", "", "misses, % of experts needed", "fetches, %");
  std::printf("%-12s%7s |%8s%8s%8s%8s |%8s%8s%8s |%6s\n", "streams", "cached", "policy", "LRU",
              "hot set", "optimum", "policy", "LRU", "optimum", "ns");
  CompareOn(trace, "1");
  CompareOn(SideBySide(trace, kStreams, /*unrelated=*/false), "8");
  CompareOn(SideBySide(trace, kStreams, /*unrelated=*/true), "8 unrelated");
}

}  // namespace
}  // namespace expertd::test

int main(int argc, char** argv) {
  using expertd::test::Compare;
  using expertd::test::Generate;
  for (int i = 1; i < argc; ++i) {
    try {
      Compare(std::filesystem::path(argv[i]).stem(), expertd::test::ReadTrace(argv[i]));
    } catch (const std::exception& error) {
      std::fprintf(stderr, "%s is no trace: %s\n", argv[i], error.what());
      return 1;
    }
  }
  Compare("generated, mixed", Generate({}));
  Compare("generated, fixed favourites", Generate({.lasting = 1, .drift = 0}));
  Compare("generated, drift alone", Generate({.lasting = 0, .noise = 0, .persistence = 0.8}));
  Compare("generated, a new topic every 50 tokens",
          Generate({.lasting = 2, .drift = 0, .topic_tokens = 50}));
  Compare("generated, uniform", Generate({.lasting = 0, .drift = 0}));
}
