// A checked copy of cu_seq_lens, and finding a row's request in it.

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_CU_SEQ_LENS_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_CU_SEQ_LENS_H_

#include <cstdint>

#include "kernels/abi/base/support.h"
#include "kernels/gpu/portable/base/wave.h"

namespace expertd::portable {

// One block. If it reports an entry, the copy ends in 0, so that no row has a request.
struct CheckCuSeqLens {
  static constexpr int kThreads = 256;
  struct Local {
    int32_t bad;
  };

  ExpertdTensor cu_seq_lens;  // [B + 1] i32
  int64_t rows;
  int64_t max_length;  // The most rows that a request may have.
  ExpertdStatusRecord* status;
  int32_t* starts;  // out [B + 1]

  template <typename Wave>
  EXPERTD_DEVICE void operator()(const Wave& wave, Local& local) const {
    const int64_t count = cu_seq_lens.shape[0];
    if (wave.thread() == 0) local.bad = 0;
    for (int64_t i = wave.thread(); i < count; i += kThreads) {
      starts[i] = LoadIndex(cu_seq_lens.data, EXPERTD_I32, i);
    }
    wave.Barrier();
    for (int64_t i = wave.thread(); i < count; i += kThreads) {
      const int64_t length = int64_t{starts[i]} - (i == 0 ? 0 : starts[i - 1]);
      if (length >= 0 && length <= (i == 0 ? 0 : max_length) && starts[i] <= rows) continue;
      Report(wave, status, {EXPERTD_INDEX_CU_SEQ_LENS, i, starts[i]});
      wave.AtomicAdd(&local.bad, 1);
    }
    wave.Barrier();
    if (wave.thread() == 0 && local.bad != 0) starts[count - 1] = 0;
  }
};

// The b with starts[b] <= row < starts[b + 1], for a row below starts[requests].
EXPERTD_DEVICE int32_t RequestOfRow(const int32_t* starts, int32_t requests, int64_t row) {
  int32_t low = 0;
  for (int32_t high = requests; high - low > 1;) {
    const int32_t middle = low + (high - low) / 2;
    if (starts[middle] <= row) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

}  // namespace expertd::portable

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_CU_SEQ_LENS_H_
