// The doorbell's kernel on a real GPU, with this thread in the daemon's place. The cell always
// ends the stream's wait at once, so each test is bounded by the kernel's patience.

#include "client/cpp/doorbell.h"

#include <cstdlib>
#include <cstring>
#include <numeric>
#include <vector>

#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "tests/support/status.h"

namespace expertd::test {
namespace {

class DoorbellOnGpu : public testing::TestWithParam<bool> {
 protected:
  static constexpr uint64_t kBytes = 2 << 20;
  static constexpr auto kPause = absl::Milliseconds(20);

  // A ring's first page, and two buffers.
  struct alignas(4096) Memory {
    v1::RingHeader header;
    v1::RingCell cell;
    uint8_t from[kBytes], to[kBytes];
  };

  void SetUp() override {
    const auto retained = CudaContext::Retain(0);
    const char* const required = std::getenv("EXPERTD_REQUIRE_DEVICES");
    if (required != nullptr && absl::StrContains(required, "cuda:0")) {
      ASSERT_OK(retained);
    }
    if (!retained.ok()) GTEST_SKIP() << retained.status();
    context = *retained;
    if (options.sm_90 && context->Generation() < 9) GTEST_SKIP() << "the GPU is before sm_90";
    InContext([&] {
      const CudaDriver& cuda = context->cuda();
      ASSERT_EQ(cuda.host_register(memory.get(), sizeof(Memory), CudaDriver::kDeviceMap), 0);
      ASSERT_EQ(cuda.host_device_pointer(&ring, memory.get(), 0), 0);
    });
    for (uint64_t i = 0; i < kBytes; ++i) memory->from[i] = 1 + i % 251;
  }

  void TearDown() override {
    if (ring == 0) return;
    memory->cell.withdrawn = 1;
    EXPECT_OK(context->Synchronize());
    InContext([&] { context->cuda().host_unregister(memory.get()); });
  }

  void InContext(absl::FunctionRef<void()> work) {
    EXPECT_OK(context->Run([&] { return work(), absl::OkStatus(); }));
  }

  // One after another, with gaps, from `offset` on. `expected` gets what they leave in `to`.
  std::vector<DeviceCopy> Copies(const std::vector<uint64_t>& sizes, uint64_t offset = 0) {
    std::memset(memory->to, 0, kBytes);
    expected.assign(kBytes, 0);
    std::vector<DeviceCopy> copies;
    for (const uint64_t bytes : sizes) {
      copies.push_back(
          {ring + offsetof(Memory, to) + offset, ring + offsetof(Memory, from) + offset, bytes});
      std::memcpy(&expected[offset], memory->from + offset, bytes);
      offset += (bytes / 16 + 2) * 16;
    }
    return copies;
  }

  bool Copied() const { return std::memcmp(memory->to, expected.data(), kBytes) == 0; }

  const std::unique_ptr<Memory> memory = std::make_unique<Memory>();
  std::shared_ptr<const CudaContext> context;
  Doorbell::Options options = {.spins = true, .sm_90 = GetParam()};
  uint64_t ring = 0;
  std::vector<uint8_t> expected;
};

INSTANTIATE_TEST_SUITE_P(, DoorbellOnGpu, testing::Bool());

TEST_P(DoorbellOnGpu, CopiesEveryByteAndNoOther) {
  const Doorbell doorbell(context, options);
  ASSERT_TRUE(doorbell.has_kernel());
  const std::vector<std::vector<uint64_t>> cases = {{},
                                                    {4},
                                                    {6},
                                                    {16},
                                                    {48, 24, 40},
                                                    {4096, 32},
                                                    {8188, 8196},
                                                    {16400, 8},
                                                    {65536, 512, 512},
                                                    {65552, 65540},
                                                    {524288, 524304},
                                                    {4, 16, 20, 32, 64, 12}};
  for (uint32_t number = 1; const auto& sizes : cases) {
    for (const uint64_t offset : {0, 1, 4}) {
      SCOPED_TRACE(testing::PrintToString(sizes) + " at " + std::to_string(offset));
      InContext(
          [&] { EXPECT_OK(doorbell.Ring(nullptr, Copies(sizes, offset), true, ring, ++number)); });
      ASSERT_OK(context->Synchronize());
      EXPECT_TRUE(Copied());
      EXPECT_EQ(memory->cell.state, number);
      EXPECT_EQ(Doorbell::Trace(memory->header), number);

      memory->cell.state = v1::RingCell::kAnswered;
      InContext([&] { EXPECT_OK(doorbell.Wait(nullptr, Copies(sizes, offset), true, ring)); });
      ASSERT_OK(context->Synchronize());
      EXPECT_TRUE(Copied());
      EXPECT_EQ(memory->cell.state, v1::RingCell::kAnswered);
    }
  }
}

TEST_P(DoorbellOnGpu, NoticeReleasesNothing) {
  const Doorbell doorbell(context, options);
  ASSERT_TRUE(doorbell.has_kernel());
  for (const bool answered : {true, false}) {
    memory->cell.state = v1::RingCell::kNotice;
    InContext([&] { EXPECT_OK(doorbell.Wait(nullptr, Copies({65536}), true, ring)); });
    absl::SleepFor(kPause);
    EXPECT_EQ(std::accumulate(memory->to, memory->to + 65536, 0), 0);
    answered ? memory->cell.state = v1::RingCell::kAnswered : memory->cell.withdrawn = 1;
    ASSERT_OK(context->Synchronize());
    EXPECT_TRUE(Copied());
    EXPECT_EQ(memory->header.client_gave_up, 0);
  }
}

TEST_P(DoorbellOnGpu, SpinThatRunsOutEndsTheRingAndSaysWhy) {
  options.patience = kPause;
  const Doorbell doorbell(context, options);
  ASSERT_TRUE(doorbell.has_kernel());
  memory->cell.state = v1::RingCell::kNotice;
  InContext([&] { EXPECT_OK(doorbell.Wait(nullptr, Copies({65536}), true, ring)); });
  const absl::Time deadline = absl::Now() + absl::Seconds(5);
  while (memory->cell.withdrawn == 0 && absl::Now() < deadline) absl::SleepFor(kPause);
  EXPECT_EQ(memory->cell.withdrawn.exchange(1), 1);
  EXPECT_EQ(memory->header.client_gave_up, 1);
}

}  // namespace
}  // namespace expertd::test
