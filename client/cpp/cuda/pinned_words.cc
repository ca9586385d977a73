#include "client/cpp/cuda/pinned_words.h"

#include "client/cpp/base/macros.h"

namespace expertd {
inline namespace api {

PinnedWords::~PinnedWords() {
  const auto unregister = [this] {
    for (const auto& block : blocks_) context_->cuda().host_unregister(block.get());
    return absl::OkStatus();
  };
  context_->Run(unregister).IgnoreError();
}

absl::StatusOr<PinnedWords::Word> PinnedWords::Take() {
  const std::lock_guard lock(mutex_);
  if (free_.empty()) {
    const CudaDriver& cuda = context_->cuda();
    auto made = std::make_unique<Block>();
    EXPERTD_CLIENT_TRY(
        cuda.Check(cuda.host_register(made.get(), sizeof(Block), CudaDriver::kDeviceMap),
                   "cuMemHostRegister"));
    Block& block = *blocks_.emplace_back(std::move(made));
    uint64_t address = 0;
    EXPERTD_CLIENT_TRY(
        cuda.Check(cuda.host_device_pointer(&address, &block, 0), "cuMemHostGetDevicePointer"));
    for (std::atomic<uint32_t>& word : block.words) {
      free_.push_back({&word, address});
      address += sizeof word;
    }
  }
  const Word word = free_.back();
  free_.pop_back();
  return word;
}

void PinnedWords::GiveBack(Word word) {
  *word.host = 0;
  const std::lock_guard lock(mutex_);
  free_.push_back(word);
}

}  // namespace api
}  // namespace expertd
