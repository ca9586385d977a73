// The memory that inline tensors take, and the buffers that large ones reuse.

#include <future>
#include <numeric>

#include "service/base/spare_buffers.h"
#include "tests/service/harness.h"

namespace expertd::test {
namespace {

using testing::HasSubstr;

constexpr int64_t kWidth = 1024;
constexpr int64_t kRowsInMib = 256;

// Its request and its reply each have `rows` rows.
absl::Status Copy(const Client& client, int64_t rows, Door door, float first = 0) {
  std::vector<float> x(rows * kWidth), out(x.size());
  std::iota(x.begin(), x.end(), first);
  const Client::Result result =
      client.MoeSum({.x = Tensor::Host(x.data(), DType::kF32, {rows, 1, kWidth}),
                     .out = Tensor::Host(out.data(), DType::kF32, {rows, kWidth})},
                    {.door = door});
  return !result.ok() || out == x ? result.status() : absl::DataLossError("the sum is wrong");
}

bool NothingIsInFlight(const TestDaemon& daemon) {
  return Eventually([&] {
    return std::ranges::any_of(Must(daemon.client.GetMetrics()), [](MetricSample sample) {
      return sample.name == "expertd_resource_used" &&
             sample.labels["resource"] == "inline_bytes" && sample.value == 0;
    });
  });
}

TEST(InlineTensors, CountAgainstTheLeaseAndTheDaemon) {
  const TestDaemon daemon(
      {.devices = "mock:0", .flags = {"--max_lease_inline_mib=3", "--max_total_inline_mib=4"}});
  const Client other = daemon.Connect();
  const auto refused = [](const char* flag) {
    return StatusIs(Code::kResourceExhausted, HasSubstr(flag));
  };
  for (const Door door : {Door::kUnary, Door::kStream}) {
    // First the request is too much, and then the reply.
    EXPECT_THAT(Copy(other, 3 * kRowsInMib, door), refused("--max_lease_inline_mib"));
    EXPECT_THAT(Copy(other, 2 * kRowsInMib, door), refused("--max_lease_inline_mib"));

    const int launches = daemon.modules.Count("launch");
    daemon.modules.Set("hold_wait");
    auto held =
        std::async(std::launch::async, [&] { return Copy(daemon.client, kRowsInMib, door); });
    EXPECT_TRUE(daemon.modules.Await("launch", launches + 1));
    EXPECT_THAT(Copy(other, kRowsInMib, door), refused("--max_total_inline_mib"));
    daemon.modules.Clear("hold_wait");
    EXPECT_OK(held.get());
    EXPECT_TRUE(NothingIsInFlight(daemon));
    EXPECT_OK(Copy(other, kRowsInMib, door));
    EXPECT_TRUE(NothingIsInFlight(daemon));
  }
  const Region region = Must(other.CreateRegion({.bytes = 4 << 20, .map = false}));
  std::string bytes(4 << 20, 0);
  EXPECT_THAT(region.Write(0, bytes.data(), bytes.size()), refused("--max_lease_inline_mib"));
  EXPECT_THAT(region.Read(0, bytes.data(), bytes.size()), refused("--max_lease_inline_mib"));
}

TEST(InlineTensors, CallsOfManySizesReuseBuffersAndGetTheirOwnResults) {
  const TestDaemon daemon;
  const auto run = [&](float first) {
    const Client client = daemon.Connect();
    for (const int64_t rows : {300, 200, 300, 127, 128, 600, 310, 2049})
      EXPECT_OK(Copy(client, rows, Door::kUnary, first));
  };
  auto beside = std::async(std::launch::async, run, 1);
  run(2);
  beside.get();
}

TEST(InlineTensors, WhatAnOpLeavesUnwrittenIsZeroInAReusedBuffer) {
  const TestDaemon daemon;
  const Region region = Must(daemon.client.CreateRegion({.bytes = 4096}));
  const int64_t rows = kRowsInMib * kWidth * sizeof(float) / 128;
  const int32_t table = 0, ends[] = {0, 0};
  const Client other = daemon.Connect();
  for (const Client* earlier : {&daemon.client, &other}) {
    ASSERT_OK(Copy(*earlier, kRowsInMib, Door::kUnary, 1));
    std::vector<uint8_t> keys(rows * 128, 1);
    ASSERT_OK(daemon.client.GatherIndexerKQuantCache(
        {.cache = {region.View(DType::kU8, {1, 1, 132})},
         .block_table = Tensor::Host(&table, DType::kI32, {1, 1}),
         .cu_seq_lens = Tensor::Host(ends, DType::kI32, {2}),
         .keys = Tensor::Host(keys.data(), DType::kF8E4m3fn, {rows, 128})}));
    EXPECT_EQ(std::ranges::count(keys, 0), std::ssize(keys));
  }
}

TEST(SpareBuffers, GoToTheirOwnerFirstAndAreFreedWhenIdle) {
  service::FreeSpareBuffers();
  for (const uint64_t owner : {1, 2, 3})
    service::KeepSpareBuffer({std::make_unique<std::string>(1000, 'x'), owner});
  EXPECT_EQ(service::TakeSpareBuffer(1001, 1).bytes, nullptr);
  EXPECT_EQ(service::TakeSpareBuffer(499, 1).bytes, nullptr);
  EXPECT_EQ(service::TakeSpareBuffer(1000, 2).owner, 2);
  EXPECT_EQ(service::TakeSpareBuffer(500, 2).owner, 3);
  EXPECT_FALSE(service::FreeSpareBuffers(std::chrono::hours(1)));
  EXPECT_TRUE(service::FreeSpareBuffers());
  EXPECT_EQ(service::TakeSpareBuffer(1000, 1).bytes, nullptr);
}

}  // namespace
}  // namespace expertd::test
