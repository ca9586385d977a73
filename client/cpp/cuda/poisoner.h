// Finds the memory that a stream overwrites if its call fails: floats with NaN and integers with
// -1, so that nothing stale passes for a result.

#ifndef EXPERTD_CLIENT_CPP_CUDA_POISONER_H_
#define EXPERTD_CLIENT_CPP_CUDA_POISONER_H_

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "absl/status/status.h"
#include "client/cpp/cuda/doorbell.h"
#include "client/cpp/cuda/pinned_words.h"
#include "expertd/region.h"

namespace expertd {
inline namespace api {

// It knows a client's mapped regions. A graph may outlive one, so each fill in a region has a
// guard: a pinned word that holds the region's serial number for as long as it is mapped.
// Thread-safe.
class Poisoner {
 public:
  void Add(const Region& region);
  // Call it before the region is unmapped. If it has been an output, this waits for the GPU.
  void Remove(const Region& region);

  // In the context of `words`. Appends the fills that cover `output`, and no byte of its gaps.
  absl::Status Cover(const char* name, const Tensor& output,
                     const std::shared_ptr<PinnedWords>& words, Doorbell::Fills& fills);

 private:
  // How one GPU reaches a region.
  struct View {
    uint64_t address = 0;
    PinnedWords::Word guard;
    bool registered = false;  // Whether this class registered it as pinned host memory.
  };

  struct Mapped {
    void* data;
    uint64_t bytes;
    std::optional<int> cuda_ordinal;
    uint32_t serial;
    std::map<std::shared_ptr<PinnedWords>, View> views;
  };

  static absl::StatusOr<View> MakeView(const Mapped& region, PinnedWords& words);

  std::mutex mutex_;  // Guards both.
  std::map<uint64_t, Mapped> regions_;
  uint32_t last_serial_ = 0;
};

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_CUDA_POISONER_H_
