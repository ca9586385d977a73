#include "kernels/ops/status_record.h"

#include <algorithm>
#include <string>

#include "absl/strings/str_cat.h"
#include "kernels/ops/tensor.h"

namespace expertd::ops {
namespace {

// In the order of ExpertdIndexTensor.
constexpr absl::string_view kTensorNames[] = {
    "topk_ids",     "expert_map",       "input_ids",
    "tid2eid",      "inv_permuted_idx", "expert_first_token_offset",
    "slot_mapping", "block_table",      "cu_seq_lens",
    "row_starts",   "row_ends",         "seq_lens",
    "index_offsets"};

std::string Limit(const Step& step, ExpertdIndexTensor tensor) {
  return std::visit(
      [tensor](const auto& args) -> std::string {
        if constexpr (requires { args.status; } || requires { args.segment; })
          return IndexLimit(args, tensor);
        return "no index was expected";
      },
      step.arguments());
}

}  // namespace

void ResetStatus(ExpertdStatusRecord& record) {
  std::ranges::fill(record.words, UINT64_MAX);
  record.failure_flag = UINT64_MAX;
}

void Report(ExpertdStatusRecord* record, const BadIndex& bad) {
  if (record == nullptr) return;
  for (int i = 0; i < 4; ++i) record->words[i] = std::min(record->words[i], StatusWord(bad, i));
}

std::optional<BadIndex> ReadStatus(const ExpertdStatusRecord& record) {
  const uint64_t first = record.words[0];
  if (first == ~uint64_t{0}) return std::nullopt;
  uint64_t value = 0;
  for (int i = 0; i < 4; ++i) value |= (record.words[i] & 0xffff) << (16 * i);
  return BadIndex{.tensor = static_cast<ExpertdIndexTensor>(first >> 56),
                  .position = static_cast<int64_t>(first << 8 >> 24),
                  .value = static_cast<int64_t>(value)};
}

absl::Status ToStatus(const ExpertdStatusRecord& record, const Step& step) {
  const std::optional<BadIndex> bad = ReadStatus(record);
  if (!bad) return absl::OkStatus();
  const auto index = static_cast<size_t>(bad->tensor);
  Step copy = step;
  for (const Operand& operand : copy.operands()) {
    if (operand.output || index >= std::size(kTensorNames)) continue;
    if (operand.name != kTensorNames[index]) continue;
    return absl::InvalidArgumentError(
        absl::StrCat(operand.name, PositionText(*operand.tensor, bad->position), " is ", bad->value,
                     ", but ", Limit(step, bad->tensor)));
  }
  return absl::InternalError(absl::StrCat("a kernel reported a bad index in tensor ", index,
                                          ", which ", OpName(step.op()), " was not given"));
}

}  // namespace expertd::ops
