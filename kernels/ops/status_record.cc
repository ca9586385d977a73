#include "kernels/ops/status_record.h"

#include <algorithm>
#include <string>

#include "absl/strings/str_cat.h"
#include "kernels/ops/limits.h"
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

// The limit that a bad index broke, as the end of a sentence.

std::string Limit(const ExpertdRouteArgs& args, ExpertdIndexTensor tensor) {
  if (tensor == EXPERTD_INDEX_INPUT_IDS) {
    return absl::StrCat("tid2eid has ", args.tid2eid.shape[0], " rows");
  }
  return absl::StrCat("logits has ", args.logits.shape[1], " experts");
}

template <typename Arguments>
  requires(!requires(Arguments args) { args.status; })
std::string Limit(const Arguments&, ExpertdIndexTensor) {
  return "no index was expected";
}

std::string Limit(const FusedMoeCall& call, ExpertdIndexTensor tensor) {
  const ExpertdTensor& map = call.segment.expert_map;
  if (tensor == EXPERTD_INDEX_TOPK_IDS && Present(map)) {
    return absl::StrCat("expert_map has ", map.shape[0], " experts");
  }
  if (tensor == EXPERTD_INDEX_TOPK_IDS && call.args.global_experts != call.spec.experts) {
    return absl::StrCat("these weights are part of ", call.args.global_experts, " experts");
  }
  return absl::StrCat("these weights have ", call.spec.experts, " experts");
}

std::string Limit(const ExpertdMoeAlignBlockSizeArgs& args, ExpertdIndexTensor) {
  return absl::StrCat("num_experts is ", args.num_experts);
}

std::string Limit(const ExpertdMoePermuteArgs& args, ExpertdIndexTensor tensor) {
  if (tensor == EXPERTD_INDEX_TOPK_IDS) return absl::StrCat("num_experts is ", args.num_experts);
  return absl::StrCat("num_local_experts is ", args.expert_first_token_offset.shape[0] - 1);
}

std::string Limit(const ExpertdMoeUnpermuteArgs& args, ExpertdIndexTensor tensor) {
  const int64_t rows = args.permuted.shape[0];
  const int64_t slots = ElementCount(args.inv_permuted_idx);
  if (tensor == EXPERTD_INDEX_INV_PERMUTED_IDX && slots > rows) {
    return absl::StrCat("there are ", slots, " slots");
  }
  return absl::StrCat("permuted has ", rows, " rows");
}

std::string Limit(const ExpertdMoeSumArgs& args, ExpertdIndexTensor tensor) {
  if (tensor == EXPERTD_INDEX_EXPERT_MAP || !Present(args.expert_map)) {
    return "the only negative id is -1";
  }
  return absl::StrCat("expert_map has ", args.expert_map.shape[0], " experts");
}

std::string Limit(const ExpertdIndexerCache& cache, ExpertdIndexTensor tensor) {
  const int64_t blocks = cache.blocks.shape[0];
  if (tensor == EXPERTD_INDEX_BLOCK_TABLE) return absl::StrCat("the cache has ", blocks, " blocks");
  return absl::StrCat("the cache has ", blocks * cache.blocks.shape[1], " slots");
}

std::string WindowLimit(const ExpertdTensor& logits, const ExpertdTensor& table,
                        int64_t block_size) {
  std::string limit = absl::StrCat("logits has ", logits.shape[1], " columns");
  const int64_t keys = Present(table) ? table.shape[1] * block_size : logits.shape[1];
  if (keys >= logits.shape[1]) return limit;
  return absl::StrCat(limit, " and a row of block_table holds ", keys, " keys");
}

std::string Limit(const ExpertdIndexerKQuantAndCacheArgs& args, ExpertdIndexTensor tensor) {
  return Limit(args.cache, tensor);
}

std::string Limit(const ExpertdGatherIndexerKQuantCacheArgs& args, ExpertdIndexTensor tensor) {
  if (tensor != EXPERTD_INDEX_CU_SEQ_LENS) return Limit(args.cache, tensor);
  return absl::StrCat("it must rise from 0 to at most ", args.keys.shape[0], ", by at most ",
                      args.block_table.shape[1] * args.cache.blocks.shape[1], " a request");
}

std::string Limit(const ExpertdFp8MqaLogitsArgs& args, ExpertdIndexTensor tensor) {
  std::string limit = absl::StrCat("there are ", args.keys.shape[0], " keys");
  if (!args.relative || tensor == EXPERTD_INDEX_ROW_STARTS) return limit;
  return absl::StrCat(limit, " and a window may span ", args.logits.shape[1]);
}

std::string Limit(const ExpertdFp8PagedMqaLogitsArgs& args, ExpertdIndexTensor tensor) {
  if (tensor != EXPERTD_INDEX_SEQ_LENS) return Limit(args.cache, tensor);
  return WindowLimit(args.logits, args.block_table, args.cache.blocks.shape[1]);
}

std::string Limit(const ExpertdTopKPerRowArgs& args, ExpertdIndexTensor tensor) {
  if (tensor == EXPERTD_INDEX_CU_SEQ_LENS) {
    return absl::StrCat("it must rise from 0 to ", args.logits.shape[0]);
  }
  if (tensor == EXPERTD_INDEX_BLOCK_TABLE) {
    return absl::StrCat("a block must be from 0 to ", kMaxCacheSlots / args.block_size - 1);
  }
  if (tensor == EXPERTD_INDEX_INDEX_OFFSETS) {
    return absl::StrCat("an index plus its offset must be at most ", INT32_MAX);
  }
  if (tensor == EXPERTD_INDEX_ROW_STARTS) return WindowLimit(args.logits, {}, 0);
  const bool shifted = tensor == EXPERTD_INDEX_SEQ_LENS && Present(args.row_starts);
  return absl::StrCat(shifted ? "it counts from row_starts, and " : "",
                      WindowLimit(args.logits, args.block_table, args.block_size));
}

std::string Limit(const ExpertdIndexerSelectArgs& args, ExpertdIndexTensor tensor) {
  if (tensor == EXPERTD_INDEX_CU_SEQ_LENS) {
    return absl::StrCat("it must rise from 0 to at most ", args.q.shape[0]);
  }
  if (tensor != EXPERTD_INDEX_SEQ_LENS) return Limit(args.cache, tensor);
  return absl::StrCat("a request may have ", (args.max_keys + 1) * args.tokens_per_key - 1,
                      " tokens");
}

}  // namespace

void ResetStatus(ExpertdStatusRecord& record) {
  std::ranges::fill(record.words, UINT64_MAX);
  record.failure_flag = UINT64_MAX;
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
    const auto limit = [&](const auto& args) { return Limit(args, bad->tensor); };
    return absl::InvalidArgumentError(
        absl::StrCat(operand.name, PositionText(*operand.tensor, bad->position), " is ", bad->value,
                     ", but ", std::visit(limit, step.arguments())));
  }
  return absl::InternalError(absl::StrCat("a kernel reported a bad index in tensor ", index,
                                          ", which ", OpName(step.op()), " was not given"));
}

}  // namespace expertd::ops
