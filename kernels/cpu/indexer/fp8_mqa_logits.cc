#include <algorithm>
#include <cstring>

#include "kernels/cpu/indexer/scorer.h"
#include "kernels/cpu/runtime/ops.h"
#include "kernels/cpu/runtime/tensor.h"

namespace expertd::cpu {
namespace {

class DenseKeys final : public KeySource {
 public:
  explicit DenseKeys(const ExpertdFp8MqaLogitsArgs& args) : args_(args) {}

  void Fill(const Isa& /*isa*/, int64_t /*request*/, KeyTile& tile) const override {
    for (int64_t i = 0; i < tile.keys.size(); ++i) {
      std::memcpy(tile.values[i], Row(args_.keys, tile.keys.begin + i), args_.keys.shape[1]);
    }
    std::copy_n(Data<float>(args_.key_scales) + tile.keys.begin, tile.keys.size(), tile.scales);
  }

 private:
  const ExpertdFp8MqaLogitsArgs& args_;
};

// The row's window. A bad one is reported, and is empty.
Range Window(const ExpertdFp8MqaLogitsArgs& args, int64_t row) {
  const int64_t start = IndexAt(args.row_starts, row);
  const int64_t end = IndexAt(args.row_ends, row);
  if (start < 0 || start > args.keys.shape[0]) {
    Report(args.status, {EXPERTD_INDEX_ROW_STARTS, row, start});
    return {};
  }
  if (end > std::min(args.keys.shape[0], start + args.logits.shape[1])) {
    Report(args.status, {EXPERTD_INDEX_ROW_ENDS, row, end});
    return {};
  }
  return {start, std::max(start, end)};
}

}  // namespace

uint64_t ScratchBytes(const Device&, const ExpertdFp8MqaLogitsArgs&) { return 0; }

void Run(Device& device, const ExpertdFp8MqaLogitsArgs& args, void* /*scratch*/) {
  const DenseKeys keys(args);
  const Scoring scoring = {.q = args.q,
                           .weights = args.weights,
                           .keys = keys,
                           .format = args.keys.dtype,
                           .clean_width = args.clean ? args.logits.shape[1] : 0};
  ScoreAll(device, scoring, [&](int64_t row) {
    const Range window = Window(args, row);
    return ScoredRow{.row = row,
                     .request = 0,
                     .keys = window,
                     .logits = Row<float>(args.logits, row),
                     .column = args.relative ? 0 : window.begin};
  });
}

}  // namespace expertd::cpu
