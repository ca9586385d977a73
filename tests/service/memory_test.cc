// Regions, tickets, limits, and the way of tensors to a device and back.

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cmath>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "service/base/host_memory.h"
#include "tests/service/harness.h"

namespace expertd::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

uint64_t ResidentBytes(int fd) {
  struct stat file = {};
  EXPECT_EQ(fstat(fd, &file), 0);
  return file.st_blocks * 512;
}

TEST(HostRegion, IsReservedAndSealedAndLastsWhileItIsHeld) {
  const TestDaemon daemon;
  const std::string reply = Must(daemon.Rpc("CreateRegion", "bytes: 1048575 map: true"));
  EXPECT_EQ(Field(reply, "mapped_bytes"), "1048576");
  const int fd = Redeem(daemon.process.address(), Field(reply, "ticket"));
  ASSERT_GE(fd, 0);
  EXPECT_GE(ResidentBytes(fd), 1048576);
  EXPECT_NE(ftruncate(fd, 0), 0);
  EXPECT_NE(ftruncate(fd, 2 << 20), 0);
  EXPECT_NE(fcntl(fd, F_ADD_SEALS, F_SEAL_FUTURE_WRITE), 0);

  ASSERT_EQ(pwrite(fd, "x", 1, 0), 1);
  const int bytes = daemon.Used("bytes");
  EXPECT_OK(daemon.Rpc("ReleaseRegion", "region: " + Field(reply, "region")));
  // The thread that sent the descriptor may be the region's last user.
  EXPECT_TRUE(Eventually([&] { return daemon.Used("regions") == 0; }));
  EXPECT_EQ(daemon.MappedRegions(), 0);
  char first = 0;
  EXPECT_TRUE(pread(fd, &first, 1, 0) == 1 && first == 'x');
  close(fd);
  EXPECT_TRUE(Eventually([&] { return daemon.Used("bytes") == bytes - 1048575; }));
}

TEST(HostRegion, TicketWorksOnceAndOnlyWhileTheRegionLives) {
  const TestDaemon daemon;
  const std::string address = daemon.process.address();
  const std::string used = Must(daemon.Rpc("CreateRegion", "bytes: 1 map: true"));
  const std::string gone = Must(daemon.Rpc("CreateRegion", "bytes: 1 map: true"));
  EXPECT_OK(daemon.Rpc("ReleaseRegion", "region: " + Field(gone, "region")));
  EXPECT_EQ(Redeem(address, Field(gone, "ticket")), -1);
  EXPECT_EQ(Redeem(address, std::string(1000, 'x')), -1);
  EXPECT_EQ(close(Redeem(address, Field(used, "ticket"))), 0);
  EXPECT_EQ(Redeem(address, Field(used, "ticket")), -1);
}

TEST(HostRegion, ReadPastAMessageIsRefused) {
  const TestDaemon daemon;
  const Region region = Must(daemon.client.CreateRegion({.bytes = 256 << 20, .map = false}));
  EXPECT_THAT(
      daemon.Rpc("ReadRegion", absl::StrCat("bytes: 268435456 from {region: ", region.id(), "}")),
      StatusIs(Code::kResourceExhausted, HasSubstr("limit is 268431360")));
}

TEST(LeaseLimits, HoldForEachLeaseAndAreGivenBack) {
  const TestDaemon daemon(
      {.devices = "cpu", .flags = {"--max_lease_mib=1", "--max_lease_regions=2"}});
  const Client& client = daemon.client;
  const uint64_t beside_ring = (1 << 20) - daemon.Used("bytes");
  Region all = Must(client.CreateRegion({.bytes = beside_ring}));
  const auto no_bytes = StatusIs(Code::kResourceExhausted, HasSubstr("may have 1 MiB"));
  EXPECT_THAT(client.CreateRegion({.bytes = 1}), no_bytes);
  EXPECT_THAT(LoadOnes(client), no_bytes);
  EXPECT_OK(daemon.Connect().CreateRegion({.bytes = beside_ring}));
  EXPECT_OK(all.Release());
  const Region one = Must(client.CreateRegion({.bytes = 1}));
  const Experts two = Must(LoadOnes(client));
  EXPECT_THAT(client.CreateRegion({.bytes = 1}),
              StatusIs(Code::kResourceExhausted, HasSubstr("may have 2")));
}

TEST(AvailableHostBytes, IsTheTightestOfTheMachineAndEveryCgroup) {
  const TempDir root;
  const auto write = [&](const std::string& path, const std::string& text) {
    create_directories((root.path() / path).parent_path());
    WriteFile(root.path() / path, text);
  };
  write("proc/meminfo", "MemTotal: 99 kB\nMemAvailable:   50 kB\n");
  write("proc/self/cgroup", "4:memory:/docker/abc\n0::/pod/daemon\n");
  write("sys/fs/cgroup/pod/daemon/memory.max", "max\n");
  EXPECT_EQ(service::AvailableHostBytes(root.path()), 50 * 1024);
  write("sys/fs/cgroup/pod/memory.max", "9000\n");
  write("sys/fs/cgroup/pod/memory.current", "8000\n");
  write("sys/fs/cgroup/pod/memory.stat", "shmem 500\ninactive_file 200\nactive_file 30\n");
  EXPECT_EQ(service::AvailableHostBytes(root.path()), 1230);
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "700\n");
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", "800\n");
  EXPECT_EQ(service::AvailableHostBytes(root.path()), 0);
}

// Sums x [3,2,4] into out [3,4], each with gaps, and checks every float of the output's region.
void ExpectStridedSum(const Client& client, const Region& in, const Region& out,
                      const std::string& device, const Dims& strides = {20, 6, 1}) {
  std::vector<float> x(64);
  std::iota(x.begin(), x.end(), 0);
  std::vector<float> expected(24, -1);
  Store(in, 0, x);
  Store(out, 0, expected);
  for (int t = 0; t < 3; ++t) {
    for (int h = 0; h < 4; ++h) {
      expected[1 + 7 * t + h] = x[t * strides[0] + h] + x[t * strides[0] + strides[1] + h];
    }
  }
  EXPECT_OK(client.MoeSum({.x = in.View(DType::kF32, {3, 2, 4}, 0, strides),
                           .out = out.View(DType::kF32, {3, 4}, 4, {7, 1})},
                          {.device = device}));
  EXPECT_EQ(Contents<float>(out, 0, 24), expected);
}

// On the mock GPU everywhere, and on a real one where there is one.
class DeviceMemory : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    try {
      daemon.emplace(LaunchOptions{.devices = gpu + ",mock:1,cpu"});
    } catch (const std::runtime_error& absent) {
      const char* const required = std::getenv("EXPERTD_REQUIRE_DEVICES");
      const std::vector<std::string> names = absl::StrSplit(required ? required : "", ',');
      if (gpu == "mock:0" || std::ranges::count(names, gpu) != 0) throw;
      GTEST_SKIP() << absent.what();
    }
  }

  Region NewRegion(const std::string& device, uint64_t bytes = 4096) const {
    return Must(daemon->client.CreateRegion({.bytes = bytes, .device = device, .map = false}));
  }

  const std::string gpu = GetParam();
  std::optional<TestDaemon> daemon;
};

TEST_P(DeviceMemory, NewRegionHoldsZerosWhateverWasThereBefore) {
  for (int i = 0; i < 3; ++i) {
    const Region region = NewRegion(gpu, 1 << 20);
    EXPECT_TRUE(Contents<char>(region, 0, 1 << 20) == std::vector<char>(1 << 20));
    Store(region, 0, std::vector<char>(1 << 20, 'x'));
  }
}

TEST_P(DeviceMemory, BytesAreCopiedBetweenAnyRegions) {
  std::vector<uint32_t> values((4 << 20) + 5);  // More than one piece of a copy through the host.
  std::iota(values.begin(), values.end(), 1);
  const uint64_t bytes = values.size() * 4;
  Region from = NewRegion(gpu, bytes + 8);
  Store(from, 4, values);
  for (const std::string& device :
       std::vector<std::string>{gpu, "mock:1", gpu, "cpu", "cpu", gpu}) {
    Region to = NewRegion(device, bytes + 8);
    ASSERT_OK(daemon->client.CopyRegion(to.At(4), from.At(4), bytes));
    from = std::move(to);
  }
  EXPECT_TRUE(Contents<uint32_t>(from, 4, values.size()) == values);
  EXPECT_THAT(Contents<uint32_t>(from, bytes + 4, 1), ElementsAre(0));
}

TEST_P(DeviceMemory, AnyDeviceUsesAnyRegionAndLeavesItsGaps) {
  const std::string devices[] = {gpu, "mock:1", "cpu"};
  for (const std::string& in : devices) {
    for (const std::string& out : devices) {
      for (const std::string& device : devices) {
        SCOPED_TRACE(absl::StrCat("from ", in, " to ", out, " on ", device));
        ExpectStridedSum(daemon->client, NewRegion(in), NewRegion(out), device);
      }
    }
  }
}

TEST_P(DeviceMemory, InputsOfAnyStridesAreStaged) {
  const Region in = NewRegion("cpu");
  const Region out = NewRegion("cpu");
  for (const Dims& strides : std::vector<Dims>{{8, 4, 1},
                                               {12, 4, 1},
                                               {4, 12, 1},
                                               {0, 0, 1},
                                               {0, 40, 1},
                                               {25, 0, 1},
                                               {1, 30, 1},
                                               {2, 1, 1}}) {
    SCOPED_TRACE(testing::PrintToString(strides));
    ExpectStridedSum(daemon->client, in, out, gpu, strides);
  }
}

TEST_P(DeviceMemory, CallRunsWhereItsFirstDeviceTensorIs) {
  const Region x = NewRegion("cpu");
  const Region out = NewRegion("mock:1");
  const MoeSumArgs args = {.x = x.View(DType::kF32, {1, 1, 4}),
                           .out = out.View(DType::kF32, {1, 4})};
  EXPECT_EQ(Must(daemon->client.MoeSum(args, {.report = true})).device, "mock:1");
}

TEST_P(DeviceMemory, CacheIsUsedInPlaceOrRefused) {
  const std::vector<float> k(128, 448);
  const int32_t slot = 1;
  const std::string devices[] = {gpu, "mock:1", "cpu"};
  for (const std::string& home : devices) {
    for (const std::string& device : devices) {
      const Region cache = NewRegion(home);
      const absl::Status status =
          daemon->client
              .IndexerKQuantAndCache({.k = Tensor::Host(k.data(), DType::kF32, {1, 128}),
                                      .slot_mapping = Tensor::Host(&slot, DType::kI32, {1}),
                                      .cache = {cache.View(DType::kU8, {1, 2, 132})}},
                                     {.device = device})
              .status();
      EXPECT_THAT(Contents<uint8_t>(cache, 128, 128), Each(home == device ? 0x7e : 0));
      EXPECT_EQ(status,
                home == device
                    ? absl::OkStatus()
                    : absl::InvalidArgumentError(absl::StrCat(
                          "cache is in a region of ", home == "cpu" ? "host memory" : home,
                          ", but the call runs on ", device, ", and a cache is used in place")));
    }
  }
}

// Scores key 1 of 4 as 1, in rows that end at `end`, where an earlier call left -inf.
absl::Status ScoreOneKey(const Client& client, const Tensor& logits, const std::string& device,
                         int32_t end = 2) {
  const std::vector<uint8_t> ones(4, 0x38);
  const std::vector<float> factors(4, 1);
  const int32_t start = 1;
  std::vector<float> earlier(4);
  Fp8MqaLogitsArgs args = {.q = Tensor::Host(ones.data(), DType::kF8E4m3fn, {1, 1, 1}),
                           .keys = Tensor::Host(ones.data(), DType::kF8E4m3fn, {4, 1}),
                           .key_scales = Tensor::Host(factors.data(), DType::kF32, {4}),
                           .weights = Tensor::Host(factors.data(), DType::kF32, {1, 1}),
                           .row_starts = Tensor::Host(&start, DType::kI32, {1}),
                           .row_ends = Tensor::Host(&start, DType::kI32, {1}),
                           .logits = Tensor::Host(earlier.data(), DType::kF32, {1, 4}),
                           .clean = true};
  EXPECT_OK(client.Fp8MqaLogits(args, {.device = device}));
  EXPECT_THAT(earlier, Each(-HUGE_VALF));
  args.row_ends.data = &end;
  args.logits = logits;
  args.clean = false;
  return client.Fp8MqaLogits(args, {.device = device}).status();
}

TEST_P(DeviceMemory, UnwrittenOutputIsTheClientsOwnOrZero) {
  const std::string devices[] = {gpu, "mock:1", "cpu"};
  for (const std::string& device : devices) {
    std::vector<float> reply(4, 7);
    EXPECT_OK(ScoreOneKey(daemon->client, Tensor::Host(reply.data(), DType::kF32, {1, 4}), device));
    EXPECT_THAT(reply, ElementsAre(0, 1, 0, 0)) << device;
    for (const std::string& home : devices) {
      SCOPED_TRACE(absl::StrCat("in ", home, " on ", device));
      const Region out = NewRegion(home);
      Store(out, 0, std::vector<float>(4, 7));
      EXPECT_OK(ScoreOneKey(daemon->client, out.View(DType::kF32, {1, 4}), device));
      EXPECT_THAT(Contents<float>(out, 0, 4), ElementsAre(7, 1, 7, 7));
      EXPECT_FALSE(ScoreOneKey(daemon->client, out.View(DType::kF32, {1, 4}), device, 5).ok());
      EXPECT_THAT(Contents<float>(out, 0, 4), Each(testing::AnyOf(1, 7)));
    }
  }
}

TEST_P(DeviceMemory, ExpertsLoadFromADeviceRegion) {
  const Region ones = NewRegion(gpu, 1 << 16);
  Store(ones, 0, std::vector<uint16_t>(1 << 15, 0x3f80));
  const Experts experts = Must(daemon->client.LoadExperts(
      {.w13 = ones.View(DType::kBf16, {1, 128, 64}), .w2 = ones.View(DType::kBf16, {1, 64, 64})}));
  const float weight = 1;
  const int32_t id = 0;
  std::vector<float> out(64);
  ASSERT_OK(daemon->client.FusedMoe({.experts = experts.handle(),
                                     .x = ones.View(DType::kBf16, {1, 64}),
                                     .topk_weights = Tensor::Host(&weight, DType::kF32, {1, 1}),
                                     .topk_ids = Tensor::Host(&id, DType::kI32, {1, 1}),
                                     .out = Tensor::Host(out.data(), DType::kF32, {1, 64})}));
  EXPECT_THAT(out, Each(64 * 64 * 64));  // silu(64) is 64 in bf16.
}

TEST_P(DeviceMemory, MappedRegionSharesTheDaemonsMemory) {
  std::vector<float> seen(1024, 1);
  const std::vector<float> values = {1, 2, 3, 4};
  const auto expect_shared = [&](const std::string& id, const auto& read) {
    read();
    EXPECT_THAT(seen, Each(0));
    EXPECT_OK(daemon->Rpc("WriteRegion", "to {region: " + id + R"(} data: '\0\0\200?')"));
    read();
    EXPECT_EQ(seen[0], 1);
  };
  if (gpu == "mock:0") {
    const std::string reply =
        Must(daemon->Rpc("CreateRegion", "bytes: 4 device: 'mock:0' map: true"));
    EXPECT_EQ(Field(reply, "mapped_bytes"), "2097152");
    const int fd = Redeem(daemon->process.address(), Field(reply, "ticket"));
    expect_shared(Field(reply, "region"),
                  [&] { EXPECT_EQ(pread(fd, seen.data(), 4096, 0), 4096); });
    close(fd);
    return;
  }
  const Region region = Must(daemon->client.CreateRegion({.bytes = 4096, .device = gpu}));
  // The driver is called by name, so that this builds without CUDA.
  void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  const auto call = [driver]<typename... Arguments>(const char* name, Arguments... arguments) {
    EXPECT_EQ(reinterpret_cast<int (*)(Arguments...)>(dlsym(driver, name))(arguments...), 0)
        << name;
  };
  void* context = nullptr;
  call("cuDevicePrimaryCtxRetain", &context, region.cuda_ordinal().value());
  call("cuCtxSetCurrent", context);
  expect_shared(std::to_string(region.id()),
                [&] { call("cuMemcpyDtoH_v2", seen.data(), region.data(), size_t{4096}); });
  call("cuMemcpyHtoD_v2", region.data(), values.data(), size_t{16});
  ASSERT_OK(region.Synchronize());
  EXPECT_OK(daemon->client.MoeSum(
      {.x = region.View(DType::kF32, {1, 2, 2}), .out = region.View(DType::kF32, {1, 2}, 16)}));
  call("cuMemcpyDtoH_v2", seen.data(), region.data(), size_t{24});
  EXPECT_THAT(absl::MakeSpan(seen).first(6), ElementsAre(1, 2, 3, 4, 4, 6));
}

INSTANTIATE_TEST_SUITE_P(, DeviceMemory, testing::Values("mock:0", "cuda:0"),
                         [](const auto& gpu) { return gpu.param.substr(0, 4); });

TEST(Staging, SteadyCallsNeitherAllocateNorPin) {
  const TestDaemon daemon({.devices = "mock:0"});
  Region in = Must(daemon.client.CreateRegion({.bytes = 4096}));
  const Region out = Must(daemon.client.CreateRegion({.bytes = 4096}));
  const int pins = daemon.modules.Count("pin");
  for (int i = 0; i < 5; ++i) ExpectStridedSum(daemon.client, in, out, "");
  EXPECT_EQ(daemon.modules.Count("allocate"), 0);
  EXPECT_EQ(daemon.modules.Count("pin"), pins + 2);
  EXPECT_OK(in.Release());
  EXPECT_EQ(daemon.modules.Count("unpin"), 1);
}

TEST(Staging, DevicesOwnMemoryNeedsNoWorkspace) {
  const TestDaemon daemon({.devices = "mock:0"});
  const Region big =
      Must(daemon.client.CreateRegion({.bytes = 200 << 20, .device = "mock:0", .map = false}));
  const Region host = Must(daemon.client.CreateRegion({.bytes = 64 << 20}));
  const auto sum = [&](const Region& x) {
    return daemon.client.MoeSum({.x = x.View(DType::kF32, {16, 64, 16384}),
                                 .out = big.View(DType::kF32, {16, 16384}, 64 << 20)});
  };
  EXPECT_THAT(sum(host), StatusIs(Code::kResourceExhausted, HasSubstr("iB of workspace")));
  EXPECT_OK(sum(big));
}

}  // namespace
}  // namespace expertd::test
