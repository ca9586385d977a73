// What FusedMoe's kernels do before and after their products: they take the segments' tokens in
// chunks, sort each chunk's slots by expert into rows, and sum each token's rows of results.

#ifndef EXPERTD_KERNELS_CPU_MOE_BATCH_H_
#define EXPERTD_KERNELS_CPU_MOE_BATCH_H_

#include <cstdint>
#include <functional>
#include <span>

#include "kernels/cpu/moe/experts.h"
#include "kernels/cpu/moe/sort.h"
#include "kernels/cpu/runtime/ops.h"

namespace expertd::cpu {

// Rows in scratch.
struct RowBuffer {
  RowBuffer(int64_t width, ExpertdDType dtype)
      : pitch(PaddedWidth(CeilDiv(width * ElementBytes(dtype), sizeof(float))) * sizeof(float)) {}

  void Take(BumpAllocator& allocator, int64_t rows) { data = allocator.Take<char>(rows * pitch); }
  char* Row(int64_t row) const { return data + row * pitch; }

  char* data = nullptr;
  int64_t pitch;  // In bytes.
};

class Batch {
 public:
  // What a kernel needs.
  struct Needs {
    ExpertdDType operand;     // Of the inputs.
    bool input_for_each_row;  // Otherwise a token's rows share one, unless the experts have
                              // activation order.
    int64_t row_bytes;        // Of its own scratch, which bounds a chunk.
    ExpertdDType result = EXPERTD_F32;  // Of y.
  };

  Batch(BumpAllocator& allocator, const Device& device, const FusedMoeCall& call, Needs needs);

  // For each chunk, `multiply` must fill y(). Then the rows are summed into the segments' outputs.
  void ForEachChunk(ThreadPool& pool, const std::function<void()>& multiply);

  int64_t max_rows() const { return max_tokens_ * top_k_; }

  // The rest is about the current chunk.
  const SlotSort& sort() const { return sort_; }
  const RowBuffer& y() const { return y_; }  // [rows, H]
  int64_t input_count() const { return token_count_ * token_inputs_; }
  int64_t input_pitch() const { return x_.pitch; }
  const char* InputOf(int64_t row) const {
    return x_.Row(inputs_by_row_ ? row : token_of_row_[row]);
  }
  int32_t ImageOf(int32_t expert) const {
    return Present(args_.images) ? Data<int32_t>(args_.images)[expert] : expert;
  }
  // Converts an input to operands, padded with zeros, and returns them, or null if no row has it.
  // It may overwrite y().
  char* ReadInput(int64_t input) const;

 private:
  struct Token {
    const ExpertdMoeSegment* segment;
    int64_t index;  // Within the segment.
  };

  // The stored expert of a slot, or -1.
  int32_t ReadExpert(const Token& token, int64_t k) const;
  void SortSlots() const;
  void Sum(int64_t token) const;

  const Isa& isa_;
  const ExpertdFusedMoeArgs& args_;
  const std::span<const ExpertdMoeSegment> segments_;
  const Experts& experts_;
  const ExpertdExpertsSpec& spec_;
  const int64_t top_k_;
  const ExpertdDType operand_;
  const ExpertdDType result_;
  const bool inputs_by_row_;
  const int64_t token_inputs_;
  RowBuffer x_;  // [tokens or rows, H] operands
  RowBuffer y_;
  const int64_t max_tokens_;
  const SlotSort sort_;
  Token* const tokens_;
  int32_t* const token_of_row_;
  int64_t token_count_ = 0;
};

}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_MOE_BATCH_H_
