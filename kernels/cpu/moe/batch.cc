#include "kernels/cpu/moe/batch.h"

#include <algorithm>
#include <cstring>

#include "kernels/abi/base/half.h"
#include "kernels/cpu/runtime/tensor.h"

namespace expertd::cpu {
namespace {

// Each chunk reads the weights again, so it should give an expert many rows.
constexpr int64_t kChunkBytes = 256 << 20;

int64_t MaxTokens(std::span<const ExpertdMoeSegment> segments, int64_t token_bytes) {
  int64_t total = 0;
  for (const ExpertdMoeSegment& segment : segments) total += segment.x.shape[0];
  return std::min(total, CeilDiv(kChunkBytes, token_bytes));
}

float Round(float value, ExpertdDType dtype) {
  if (dtype == EXPERTD_F32) return value;
  return dtype == EXPERTD_BF16 ? Bf16ToFloat(FloatToBf16(value)) : F16ToFloat(FloatToF16(value));
}

// to[j] = from[order[j]], for elements of kBytes.
template <int64_t kBytes>
void Gather(std::span<const int32_t> order, const char* from, char* to) {
  for (const int32_t column : order) {
    std::memcpy(to, from + column * kBytes, kBytes);
    to += kBytes;
  }
}

}  // namespace

Batch::Batch(BumpAllocator& allocator, const Device& device, const FusedMoeCall& call, Needs needs)
    : isa_(device.isa),
      args_(call.args),
      segments_(call.segments.data(), call.args.segment_count),
      experts_(Unwrap(call.args.experts)),
      spec_(experts_.spec()),
      top_k_(call.segments[0].topk_ids.shape[1]),
      operand_(needs.operand),
      result_(needs.result),
      inputs_by_row_(needs.input_for_each_row || spec_.act_order),
      token_inputs_(inputs_by_row_ ? top_k_ : 1),
      x_(experts_.gate_up().depth, operand_),
      y_(experts_.down().padded_outputs(), result_),
      max_tokens_(
          MaxTokens(segments_, token_inputs_ * x_.pitch + top_k_ * (needs.row_bytes + y_.pitch))),
      sort_(allocator, max_rows(), spec_.experts),
      tokens_(allocator.Take<Token>(max_tokens_)),
      token_of_row_(allocator.Take<int32_t>(max_rows())) {
  x_.Take(allocator, max_tokens_ * token_inputs_ + kRowSlack);
  y_.Take(allocator, max_rows());
}

void Batch::ForEachChunk(ThreadPool& pool, const std::function<void()>& multiply) {
  const auto run = [&] {
    SortSlots();
    multiply();
    pool.ForEachRow(token_count_, top_k_ * y_.pitch, [this](int64_t token) { Sum(token); });
    token_count_ = 0;
  };
  for (const ExpertdMoeSegment& segment : segments_) {
    for (int64_t index = 0; index < segment.x.shape[0]; ++index) {
      tokens_[token_count_++] = {&segment, index};
      if (token_count_ == max_tokens_) run();
    }
  }
  if (token_count_ > 0) run();
}

int32_t Batch::ReadExpert(const Token& token, int64_t k) const {
  const ExpertdMoeSegment& segment = *token.segment;
  const bool mapped = Present(segment.expert_map);
  const int64_t id = IndexAt(segment.topk_ids, token.index, k);
  if (id == -1) return -1;
  if (id < 0 || id >= (mapped ? segment.expert_map.shape[0] : args_.global_experts)) {
    Report(segment.status, {EXPERTD_INDEX_TOPK_IDS, token.index * top_k_ + k, id});
    return -1;
  }
  if (mapped) return MapExpert(segment.expert_map, id, spec_.experts, segment.status);
  const int64_t stored = id - args_.first_expert;
  return stored >= 0 && stored < spec_.experts ? stored : -1;
}

void Batch::SortSlots() const {
  for (int64_t token = 0; token < token_count_; ++token) {
    for (int64_t k = 0; k < top_k_; ++k) {
      const int32_t expert = ReadExpert(tokens_[token], k);
      sort_.bucket[token * top_k_ + k] = expert >= 0 && ImageOf(expert) >= 0 ? expert : -1;
    }
  }
  sort_.Sort(token_count_ * top_k_);
  for (int64_t slot = 0; slot < token_count_ * top_k_; ++slot) {
    if (sort_.row[slot] >= 0) token_of_row_[sort_.row[slot]] = slot / top_k_;
  }
}

char* Batch::ReadInput(int64_t input) const {
  const int64_t token = input / token_inputs_;
  const int32_t row = inputs_by_row_
                          ? sort_.row[input]
                          : std::ranges::max(std::span(sort_.row + token * top_k_, top_k_));
  if (row < 0) return nullptr;
  const auto convert = [this](const void* from, float scale, void* to, ExpertdDType dtype) {
    RowSum row;
    row.Add(from, scale);
    isa_.sum_rows(row, spec_.dtype, {to, dtype, spec_.hidden});
  };
  const auto [segment, index] = tokens_[token];
  const char* x = Row(segment->x, index);
  char* const staged = y_.Row(input);
  if (spec_.act_order) {
    const std::span order(experts_.ColumnOrder(ImageOf(sort_.bucket[input])), spec_.hidden);
    spec_.dtype == EXPERTD_F32 ? Gather<4>(order, x, staged) : Gather<2>(order, x, staged);
    x = staged;
  }
  if (args_.weight_on_input) {
    const float rounded = Round(*Row<float>(segment->topk_weights, index), spec_.dtype);
    convert(x, rounded, staged, spec_.dtype);
    x = staged;
  }
  char* const operands = x_.Row(inputs_by_row_ ? row : token);
  convert(x, 1, operands, operand_);
  std::fill(operands + spec_.hidden * ElementBytes(operand_),
            operands + experts_.gate_up().depth * ElementBytes(operand_), 0);
  return operands;
}

void Batch::Sum(int64_t token) const {
  const auto [segment, index] = tokens_[token];
  const float* const weights = Row<float>(segment->topk_weights, index);
  RowSum sum;
  for (int64_t k = 0; k < top_k_; ++k) {
    const int32_t row = sort_.row[token * top_k_ + k];
    if (row >= 0) sum.Add(y_.Row(row), args_.weight_on_input ? 1 : weights[k]);
  }
  isa_.sum_rows(
      sum, result_,
      {.data = Row(segment->out, index),
       .dtype = segment->out.dtype,
       .width = spec_.hidden,
       .addend = Present(segment->addend) ? Row<float>(segment->addend, index) : nullptr});
}

}  // namespace expertd::cpu
