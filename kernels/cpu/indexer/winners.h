// One row of TopKPerRow's or IndexerSelect's result.

#ifndef EXPERTD_KERNELS_CPU_INDEXER_WINNERS_H_
#define EXPERTD_KERNELS_CPU_INDEXER_WINNERS_H_

#include <algorithm>
#include <array>
#include <cstdint>
#include <numeric>
#include <span>

#include "kernels/cpu/runtime/isa.h"

namespace expertd::cpu {

// The winners are kept apart from the output, which a client may be rewriting.
class Winners {
 public:
  // A window of at most `k` values is not read.
  Winners(const Isa& isa, std::span<const float> window, int64_t k)
      : k_(k), count_(std::min(std::ssize(window), k)) {
    if (std::ssize(window) > k) {
      isa.top_k(window, places());
    } else {
      std::iota(places_.begin(), places_.begin() + count_, 0);
    }
  }

  // The winners' places in the window, ascending.
  std::span<int32_t> places() { return std::span(places_).first(count_); }

  // Writes the places, and then -1 up to K.
  void CopyTo(int32_t* out) const {
    std::fill_n(std::copy_n(places_.begin(), count_, out), k_ - count_, -1);
  }

 private:
  int64_t k_;
  int64_t count_;
  std::array<int32_t, kMaxSelected> places_;
};

}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_INDEXER_WINNERS_H_
