// Host tensors between guard bytes, which can be copied anywhere as one image.

#ifndef EXPERTD_CONFORMANCE_ARENA_H_
#define EXPERTD_CONFORMANCE_ARENA_H_

#include <cstdint>
#include <functional>
#include <random>
#include <string_view>
#include <vector>

#include "kernels/ops/tensor.h"

namespace expertd::conformance {

enum class Layout {
  kDense,
  kPadded,     // Rows are slices of wider ones, and stay aligned as they were.
  kUnaligned,  // Aligned to one element, no more, with three elements between rows.
};

using Image = std::vector<char>;

// Guards, gaps between rows and blank tensors hold poison: NaN in every float dtype, and
// a negative number other than -1 in every signed one.
class Arena {
 public:
  // The same name gives the same random numbers.
  explicit Arena(std::string_view name);

  void set_layout(Layout layout) { layout_ = layout; }

  ExpertdTensor Blank(ExpertdDType dtype, ops::Dims shape);
  // Values repeat after a large prime number of elements.
  ExpertdTensor Uniform(ExpertdDType dtype, ops::Dims shape, double low, double high);
  // Of an integer dtype, from each element's row-major position.
  ExpertdTensor Ints(ExpertdDType dtype, ops::Dims shape,
                     const std::function<int64_t(int64_t)>& value);

  int64_t RandomBelow(int64_t bound) { return static_cast<int64_t>(random_() % bound); }

  // A multiple of 256.
  uint64_t bytes() const { return bytes_; }
  Image Snapshot() const;
  // The first byte at which `image` differs from the arena, or bytes().
  uint64_t FirstDifference(const Image& image) const;

  bool Holds(const ExpertdTensor& tensor) const { return Find(tensor) != nullptr; }
  // Of a tensor that the arena holds, in an image.
  uint64_t Offset(const ExpertdTensor& tensor) const;
  // The same view of an image that starts at `base`. Other tensors stay as they are.
  ExpertdTensor Rebase(const ExpertdTensor& tensor, const char* base) const;

 private:
  struct Block {
    std::vector<uint16_t> words;
    uint64_t offset;

    const char* data() const { return reinterpret_cast<const char*>(words.data()); }
    uint64_t bytes() const { return 2 * words.size(); }
  };

  const Block* Find(const ExpertdTensor& tensor) const;

  std::mt19937_64 random_;
  Layout layout_ = Layout::kDense;
  std::vector<Block> blocks_;
  uint64_t bytes_ = 0;
};

// Each run of the last dimension, in order, as a tensor of rank 1.
void ForEachRow(const ExpertdTensor& tensor,
                const std::function<void(const ExpertdTensor&)>& visit);

// Of a row.
uint64_t RowBytes(const ExpertdTensor& row);

// Of one dtype and shape.
void Copy(const ExpertdTensor& to, const ExpertdTensor& from);

// Sets every float of `tensor`, in row-major order. `values` repeats if it is too short.
void Fill(const ExpertdTensor& tensor, const std::vector<float>& values);

}  // namespace expertd::conformance

#endif  // EXPERTD_CONFORMANCE_ARENA_H_
