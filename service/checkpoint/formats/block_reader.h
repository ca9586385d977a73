// Takes the tensors of one MoE block from a checkpoint, and knows which it has taken.

#ifndef EXPERTD_SERVICE_CHECKPOINT_FORMATS_BLOCK_READER_H_
#define EXPERTD_SERVICE_CHECKPOINT_FORMATS_BLOCK_READER_H_

#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "kernels/ops/tensor.h"
#include "service/checkpoint/files/safetensors.h"

namespace expertd::service {

inline constexpr std::string_view kFloatDTypes[] = {"BF16", "F16", "F32"};

// Names follow the block's prefix. After the first fault, which it keeps, it gives absent views.
class BlockReader {
 public:
  BlockReader(const StoredTensors& tensors, std::string prefix)
      : tensors_(tensors), prefix_(std::move(prefix)) {}

  std::string FullName(const std::string& name) const { return prefix_ + name; }
  const StoredTensor* Find(const std::string& name) const;  // Null if there is none.
  bool HasNameBetween(const std::string& first, const std::string& end) const;

  // A view of a tensor that must have this shape and one of these dtypes, as the file spells them.
  ExpertdTensor Take(const std::string& name, absl::Span<const std::string_view> dtypes,
                     ops::Dims shape);
  // Lets a tensor be there, if it is.
  void Skip(const std::string& name) { taken_.insert(prefix_ + name); }
  // Likewise, for all whose names start with `module`.
  void SkipModule(const std::string& module);
  // Of the tensors whose names start with `part`.
  void RefuseLeftovers(const std::string& part);

  // These cut a view that Take gave into equal pieces for the fingerprint. Scales and zero points
  // come after all else.
  void Sample(const ExpertdTensor& view, int64_t count) { Cut(view, count, pieces_); }
  void SampleLast(const ExpertdTensor& view, int64_t count) { Cut(view, count, last_pieces_); }
  std::vector<std::string_view> Pieces() const;

  template <typename... Parts>
  ExpertdTensor Refuse(const Parts&... parts) {
    status_.Update(absl::InvalidArgumentError(absl::StrCat(parts...)));
    return {};
  }
  const absl::Status& status() const { return status_; }

 private:
  static void Cut(const ExpertdTensor& view, int64_t count, std::vector<std::string_view>& pieces);

  const StoredTensors& tensors_;
  const std::string prefix_;
  std::set<std::string> taken_;
  std::vector<std::string_view> pieces_;
  std::vector<std::string_view> last_pieces_;
  absl::Status status_;
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_CHECKPOINT_FORMATS_BLOCK_READER_H_
