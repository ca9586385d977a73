// The indexer on a cache in the frontend's own GPU memory.

#include <array>

#include "tests/ordered/mapped_fixture.h"

namespace expertd::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

// One request of four tokens. Each scores a key by its first value, and selects two.
class MappedIndexer : public Mapped {
 protected:
  static constexpr int64_t kTokens = 4, kDim = 128, kBlocks = 3, kPitch = 2 * 132 + 40;

  MappedIndexer() {
    for (int token = 0; token < kTokens; ++token) {
      k[token * kDim] = std::array{3.0F, 1.0F, 4.0F, 2.0F}[token];
      q[token * kDim] = 0x3f80;  // 1 in bf16.
    }
  }

  IndexerCache Cache() {
    Tensor tensor = Tensor::Cuda(blocks.data(), DType::kU8, {kBlocks, 2, 132});
    tensor.strides = {kPitch, 132, 1};
    return {tensor};
  }

  absl::Status Store() {
    return client
        .IndexerKQuantAndCache({.k = Tensor::Cuda(k.data(), DType::kF32, {kTokens, kDim}),
                                .slot_mapping = Tensor::Cuda(slots.data(), DType::kI32, {kTokens}),
                                .cache = Cache()},
                               {.stream = stream.handle()})
        .status();
  }

  absl::Status Select(int64_t top_k = 2) {
    return client
        .IndexerSelect({.q = Tensor::Cuda(q.data(), DType::kBf16, {kTokens, 1, kDim}),
                        .weights = Tensor::Cuda(ones.data(), DType::kF32, {kTokens, 1}),
                        .cache = Cache(),
                        .block_table = Tensor::Cuda(table.data(), DType::kI32, {1, 2}),
                        .cu_seq_lens = Tensor::Cuda(starts.data(), DType::kI32, {2}),
                        .seq_lens = Tensor::Cuda(&length, DType::kI32, {1}),
                        .top_k = top_k,
                        .indices = Tensor::Cuda(indices.data(), DType::kI32, {kTokens, 2})},
                       {.stream = stream.handle()})
        .status();
  }

  std::vector<uint8_t> blocks = std::vector<uint8_t>(kBlocks * kPitch);
  std::vector<float> k = std::vector<float>(kTokens * kDim), ones = {1, 1, 1, 1};
  std::vector<uint16_t> q = std::vector<uint16_t>(kTokens * kDim);
  std::vector<int32_t> slots = {4, 5, 2, 3}, table = {2, 1}, starts = {0, kTokens};
  std::vector<int32_t> indices = std::vector<int32_t>(kTokens * 2);
  int32_t length = kTokens;
};

TEST_F(MappedIndexer, RunsInPlaceAndOutlivesTheDaemon) {
  Start();
  ASSERT_OK(Store());
  daemon = {};
  ASSERT_OK(Select());
  ASSERT_OK(Finish());
  EXPECT_THAT(indices, ElementsAre(0, -1, 0, 1, 0, 2, 0, 2));
  EXPECT_EQ(blocks[2 * kPitch], 0x7e);  // The largest value of a key becomes 448.
  EXPECT_EQ(Driver().launches, 0);
}

TEST_F(MappedIndexer, BadCallsAreNamedAndSelectNothing) {
  Start();
  table[1] = 7;
  ASSERT_OK(Select());
  EXPECT_THAT(Finish().message(), HasSubstr("block_table[0,1] is 7, but the cache has 3 blocks"));
  EXPECT_THAT(indices, Each(-1));
  table[1] = 1, length = 5;
  ASSERT_OK(Select());
  EXPECT_THAT(Finish().message(), HasSubstr("seq_lens[0] is 5, but a request may have 4 tokens"));
  slots[3] = 6;
  ASSERT_OK(Store());
  EXPECT_THAT(Finish().message(), HasSubstr("slot_mapping[3] is 6, but the cache has 6 slots"));
  EXPECT_THAT(Select(3).message(), HasSubstr("but top_k is 3"));

  client = Connect(LaunchMode::kServed);
  EXPECT_THAT(Select().message(), HasSubstr("must be mapped, but launch is served"));
}

}  // namespace
}  // namespace expertd::test
