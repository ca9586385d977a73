// The order of the CPU's shares. A long one here takes far longer than the short ones beside it.

#include "service/cache/cpu_worker.h"

#include <algorithm>
#include <cstring>
#include <span>

#include "kernels/abi/base/image.h"
#include "tests/service/harness.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

namespace expertd::service {
namespace {

class CpuShares : public testing::Test {
 protected:
  static constexpr int32_t kHidden = 64, kTopK = 8, kLongTokens = 32768, kShortTokens = 1;
  static constexpr ExpertdExpertsSpec kSpec = {
      .experts = 1, .hidden = kHidden, .intermediate = 65536, .dtype = EXPERTD_BF16, .gated = 1};

  // The weights are zeros, and so are the sums once they are written.
  std::shared_ptr<CpuShare> Add(int32_t tokens) {
    const auto share = std::make_shared<CpuShare>();
    share->mailbox =
        Mailbox::Create({.experts = 1, .hidden = kHidden, .top_k = kTopK, .tokens = tokens})
            .value();
    std::fill_n(share->mailbox->parts().sums, kHidden, 1);
    share->experts = &experts;
    share->request = {.tokens = tokens, .k = kTopK};
    share->ids.resize(int64_t{tokens} * kTopK);
    worker->Add(share);
    return share;
  }

  static std::span<const float> FirstSums(const CpuShare& share) {
    return {share.mailbox->parts().sums, kHidden};
  }

  // Returns once it has written the sums of its first tokens.
  std::shared_ptr<CpuShare> StartLong() {
    const std::shared_ptr<CpuShare> share = Add(kLongTokens);
    EXPECT_TRUE(test::Eventually(
        [&] { return std::atomic_ref(*share->mailbox->parts().sums).load() == 0; }));
    return share;
  }

  Buffer Zeros() const {
    Buffer zeros = cpu->Allocate(ImageBytes(kSpec)).value();
    std::memset(zeros.data(), 0, zeros.bytes());
    return zeros;
  }

  const std::unique_ptr<Device> cpu =
      Device::Open(test::ModuleDir(), "cpu", {.threads = 2}).value();
  const Buffer images = Zeros();
  const Experts experts = cpu->PlaceExperts(kSpec, images.data()).value();
  std::unique_ptr<CpuWorker> worker = CpuWorker::Start(*cpu, {}).value();
};

TEST_F(CpuShares, ShortOnesInterruptALongOneWhichStopsWithItsMailbox) {
  const std::shared_ptr<CpuShare> prefill = StartLong();
  for (int step = 0; step < 3; ++step) {
    const std::shared_ptr<CpuShare> decode = Add(kShortTokens);
    ASSERT_TRUE(test::Eventually([&] { return decode->done.load(); }));
    EXPECT_OK(decode->status);
    EXPECT_THAT(FirstSums(*decode), testing::Each(0));
  }
  EXPECT_FALSE(prefill->done);
  prefill->mailbox->Close();
  ASSERT_TRUE(test::Eventually([&] { return prefill->done.load(); }));
  EXPECT_FALSE(prefill->status.ok());
}

TEST_F(CpuShares, ALongOneStopsWithTheWorker) {
  const std::shared_ptr<CpuShare> prefill = StartLong();
  worker = nullptr;
  EXPECT_FALSE(prefill->status.ok());
}

}  // namespace
}  // namespace expertd::service
