// Words of host memory that a GPU can address too.

#ifndef EXPERTD_CLIENT_CPP_CUDA_PINNED_WORDS_H_
#define EXPERTD_CLIENT_CPP_CUDA_PINNED_WORDS_H_

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/cuda/cuda_context.h"

namespace expertd {
inline namespace api {

// Thread-safe. It must outlive every kernel and graph that has one of its addresses.
class PinnedWords {
 public:
  struct Word {
    std::atomic<uint32_t>* host = nullptr;
    uint64_t address = 0;  // For the GPU.
  };

  explicit PinnedWords(std::shared_ptr<const CudaContext> context) : context_(std::move(context)) {}
  ~PinnedWords();

  const CudaContext& context() const { return *context_; }

  // Call it with the CUDA context current. The word holds 0.
  absl::StatusOr<Word> Take();
  // Sets the word to 0. It stays addressable.
  void GiveBack(Word word);

 private:
  // Whole pages, at any page size.
  struct alignas(64 << 10) Block {
    std::array<std::atomic<uint32_t>, 16 << 10> words = {};
  };

  const std::shared_ptr<const CudaContext> context_;
  std::mutex mutex_;  // Guards both.
  std::vector<std::unique_ptr<Block>> blocks_;
  std::vector<Word> free_;
};

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_CUDA_PINNED_WORDS_H_
