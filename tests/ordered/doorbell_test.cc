// The doorbell's kernel on a real GPU, with this thread in the daemon's place. The cell always
// ends the stream's wait at once, so each test is bounded by the kernel's patience.

#include "client/cpp/cuda/doorbell.h"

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

  const Doorbell& Load() { return *(loaded = Doorbell::Create(context, options).value()); }

  bool Copied() const { return std::memcmp(memory->to, expected.data(), kBytes) == 0; }

  const std::unique_ptr<Memory> memory = std::make_unique<Memory>();
  std::shared_ptr<const CudaContext> context;
  std::shared_ptr<const Doorbell> loaded;
  Doorbell::Options options = {.spins = true, .sm_90 = GetParam()};
  uint64_t ring = 0;
  std::vector<uint8_t> expected;
};

INSTANTIATE_TEST_SUITE_P(, DoorbellOnGpu, testing::Bool());

TEST_P(DoorbellOnGpu, CopiesEveryByteAndNoOther) {
  const Doorbell& doorbell = Load();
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

      memory->cell.state = v1::RingCell::kAnswered;
      InContext([&] { EXPECT_OK(doorbell.Wait(nullptr, Copies(sizes, offset), true, ring, {})); });
      ASSERT_OK(context->Synchronize());
      EXPECT_TRUE(Copied());
      EXPECT_EQ(memory->cell.state, v1::RingCell::kAnswered);
      EXPECT_EQ(doorbell.any_poisoned(), 0);
    }
  }
}

TEST_P(DoorbellOnGpu, FillsComeAfterTheCopiesAndOnlyAfterAFailure) {
  const Doorbell& doorbell = Load();
  const uint64_t to = ring + offsetof(Memory, to), guard = ring + offsetof(v1::RingHeader, taken);
  memory->header.taken = 7;
  memory->cell.state = v1::RingCell::kAnswered;
  constexpr uint64_t kFar = 1 << 20;
  for (v1::RingWord* const cause :
       {&memory->header.settled, &memory->cell.failed, &memory->cell.withdrawn}) {
    const bool failed = cause != &memory->header.settled;
    for (const uint64_t bytes : {4, 4096, 524288, 524304}) {
      SCOPED_TRACE(bytes);
      const std::vector<DeviceCopy> copies = Copies({bytes});
      // More than one launch takes. The one at kFar has lost its region.
      Doorbell::Fills fills = {
          {.address = to, .row_bytes = bytes, .byte = 0xff},
          {.address = to + kFar, .row_bytes = 9, .guard = guard, .serial = 6, .byte = 1}};
      if (failed) std::fill_n(expected.begin(), bytes, 0xff);
      for (uint64_t at = kFar + 1000; fills.size() < 9; at += 10000) {
        fills.push_back({to + at, 131, 3, 200, 2, 1001, guard, 7, 0x80});
        for (int i = 0; failed && i < 6; ++i)
          std::fill_n(&expected[at + i / 3 * 1001 + i % 3 * 200], 131, 0x80);
      }
      *cause = 1;
      InContext([&] { EXPECT_OK(doorbell.Wait(nullptr, copies, true, ring, fills)); });
      ASSERT_OK(context->Synchronize());
      *cause = 0;
      EXPECT_TRUE(Copied());
      EXPECT_EQ(Doorbell::Poisoned(memory->header).exchange(0), failed);
      EXPECT_EQ(doorbell.any_poisoned().exchange(0), failed);
    }
  }
}

TEST_P(DoorbellOnGpu, EarlySignalReleasesNothing) {
  const Doorbell& doorbell = Load();
  for (const bool answered : {true, false}) {
    memory->cell.state = v1::RingCell::kNotice;
    InContext([&] { EXPECT_OK(doorbell.Wait(nullptr, Copies({65536}), true, ring, {})); });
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
  const Doorbell& doorbell = Load();
  memory->cell.state = v1::RingCell::kNotice;
  InContext([&] { EXPECT_OK(doorbell.Wait(nullptr, Copies({65536}), true, ring, {})); });
  const absl::Time deadline = absl::Now() + absl::Seconds(5);
  while (memory->cell.withdrawn == 0 && absl::Now() < deadline) absl::SleepFor(kPause);
  EXPECT_EQ(memory->cell.withdrawn.exchange(1), 1);
  EXPECT_EQ(memory->header.client_gave_up, 1);
  ASSERT_OK(context->Synchronize());
  EXPECT_EQ(doorbell.any_poisoned(), 1);
}

}  // namespace
}  // namespace expertd::test
