// How a call's misses are split between the CPU and the link to the GPU, so that both end together.
// It goes by what each has lately taken. It reads no clock.

#ifndef EXPERTD_SERVICE_CACHE_SPLIT_H_
#define EXPERTD_SERVICE_CACHE_SPLIT_H_

#include <array>
#include <cstdint>
#include <span>

namespace expertd::service {

class Split {
 public:
  // The seconds of work that each has before it comes to this call's.
  struct Backlog {
    double link = 0;
    double cpu = 0;
  };
  struct Choice {
    size_t fetched;  // So many of the first misses. The CPU takes the others.
    double seconds;  // Until both are done.
  };

  explicit Split(uint64_t image_bytes);

  // `tokens` has those of each miss, in the order in which fetching them is preferred. The first
  // `under_way` are in the link's backlog already.
  Choice Choose(std::span<const int32_t> tokens, size_t under_way, Backlog backlog);

  double FetchSeconds() const { return fetch_.seconds; }  // Of one expert.
  double CpuSeconds(std::span<const int32_t> tokens) const;

  void NoteFetches(size_t experts, double seconds);
  void NoteCpu(std::span<const int32_t> tokens, double seconds);

 private:
  struct Estimate {
    // `share` is how much of the measured work this estimate stood for.
    void Correct(double measured_over_predicted, double share);
    void Fade();
    // Keeps an estimate that is not being measured plausible beside a related one that is.
    void KeepAbove(const Estimate& less);
    void KeepBelow(const Estimate& more);

    double seconds = 0;
    double samples = 0;
  };

  // An expert's time on the CPU is known for so many tokens, and linear in between.
  static constexpr std::array<int32_t, 5> kKnots = {1, 4, 16, 64, 256};
  using KnotWeights = std::array<double, kKnots.size()>;

  static void AddWeights(int32_t tokens, KnotWeights& weights);
  double SecondsOf(const KnotWeights& weights) const;

  // The CPU and the link read the same memory, so a fetch may be faster while the CPU is idle.
  Estimate fetch_, fetch_alone_;
  bool cpu_idle_ = false;  // By the latest choice.
  std::array<Estimate, kKnots.size()> cpu_;
  // A share of one expert for one token, which takes longer than each expert of a larger share.
  Estimate lone_;
  double credit_;  // The seconds that the CPU has lately saved, less those by which it was late.
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_CACHE_SPLIT_H_
