// Fp8MqaLogits: checks the windows, then runs a scorer (see logits.h).

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_FP8_MQA_LOGITS_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_FP8_MQA_LOGITS_H_

#include <cstdint>

#include "kernels/abi/ops/indexer.h"
#include "kernels/gpu/portable/indexer/logits.h"

namespace expertd::portable {

struct CheckWindowsBody {
  static constexpr int kThreads = 256;
  using Local = NoLocal;

  ExpertdFp8MqaLogitsArgs args;
  int32_t group_rows;
  ScoredRow* rows;

  template <typename Wave>
  EXPERTD_DEVICE void operator()(const Wave& wave, Local& /*local*/) const {
    const int32_t row = wave.block() * kThreads + wave.thread(), count = args.logits.shape[0];
    if (row >= count) return;
    const int64_t start = LoadIndex(args.row_starts.data, EXPERTD_I32, row);
    const int64_t end = LoadIndex(args.row_ends.data, EXPERTD_I32, row);
    ScoredRow checked{.group_rows = GroupLedBy(row, count, group_rows)};
    if (start < 0 || start > args.keys.shape[0]) {
      Report(wave, args.status, {EXPERTD_INDEX_ROW_STARTS, row, start});
    } else if (end > args.keys.shape[0] || end - start > args.logits.shape[1]) {
      Report(wave, args.status, {EXPERTD_INDEX_ROW_ENDS, row, end});
    } else if (start < end) {
      checked.begin = start;
      checked.end = end;
    }
    rows[row] = checked;
  }
};

template <typename Scorer>
struct Fp8MqaLogitsWith {
  using Args = ExpertdFp8MqaLogitsArgs;

  static ExpertdCode Supports(const Args& args, ExpertdError* reason) {
    return Scorer::Supports(args.q.dtype, args.q.shape[1], args.q.shape[2], reason);
  }

  static uint64_t ScratchBytes(const Args& args) { return args.q.shape[0] * sizeof(ScoredRow); }

  template <typename Launcher>
  static void Launch(Launcher& launcher, const Args& args, void* scratch) {
    const CheckWindowsBody check{args, Scorer::GroupRows(args.q.shape[1]),
                                 static_cast<ScoredRow*>(scratch)};
    launcher.Run(CeilDiv(args.q.shape[0], CheckWindowsBody::kThreads), check);
    const LogitsJob job{
        .q = OneTokenEach(args.q),
        .weights = args.weights,
        .logits = args.logits,
        .keys = KeySource::Dense(args.keys, args.key_scales),
        .rows = check.rows,
        .max_window = args.logits.shape[1],
        .relative = args.relative != 0,
    };
    Scorer::Launch(launcher, job);
    if (args.clean) CleanLogits(launcher, job);
  }
};

struct Fp8MqaLogitsKernel : Fp8MqaLogitsWith<PortableScorer> {
  static constexpr char kName[] = "portable.fp8_mqa_logits";
};

}  // namespace expertd::portable

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_FP8_MQA_LOGITS_H_
