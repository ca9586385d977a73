// Bounds on what one request or one lease can cost the others.

#include <fstream>
#include <future>
#include <latch>

#include "absl/strings/str_cat.h"
#include "expertd/v1/execute.pb.h"
#include "service/base/workers.h"
#include "service/handlers/precheck.h"
#include "tests/service/harness.h"

namespace expertd::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

constexpr char kUnknownField[] = "\x78\x01";

std::string Path(const char* method) { return absl::StrCat("/expertd.v1.Expertd/", method); }

std::string Repeat(const std::string& part, size_t count) {
  std::string whole = part;
  while (whole.size() < count * part.size()) whole += whole;
  return whole.substr(0, count * part.size());
}

int64_t PeakMib(const TestDaemon& daemon) {
  std::ifstream status(absl::StrCat("/proc/", daemon.process.pid(), "/status"));
  for (std::string word; word != "VmHWM:" && status >> word;) continue;
  int64_t kib = 0;
  EXPECT_TRUE(status >> kib);
  return kib >> 10;
}

// Through the stream.
absl::Status ExecuteSum(const TestDaemon& daemon, const std::string& sum) {
  v1::ExecuteResponse response;
  response.ParseFromString(Must(daemon.RawRpc(Path("Execute"), Nested(1, Nested(6, sum)))));
  return {static_cast<Code>(response.code()), response.message()};
}

auto TooManyIn(const char* place) {
  return StatusIs(Code::kInvalidArgument, AllOf(HasSubstr("65536 fields"), HasSubstr(place)));
}

TEST(Fields, TooManyAreRefusedWhereverTheyAre) {
  const TestDaemon daemon;
  // Below and above the size from which the daemon parses tensors itself.
  for (const size_t count : {service::kMaxRequestFields + 1, 1 << 20}) {
    const std::string unknown = Repeat(kUnknownField, count);
    const std::pair<std::string, const char*> sums[] = {
        {Nested(2, Nested(2, std::string(count, 1))), "Tensor's shape"},
        {Nested(2, Repeat("\x18\x01", count)), "Tensor's strides"},
        {Repeat(Nested(2, Nested(3, std::string(64, 1))), count / 64), "Tensor's strides"},
        {Nested(1, unknown), "CallOptions's unknown fields"},
        {"\x7b" + unknown + "\x7c", "MoeSumRequest's unknown fields"}};  // In a group.
    for (const auto& [sum, place] : sums) {
      EXPECT_THAT(daemon.RawRpc(Path("MoeSum"), sum), TooManyIn(place));
      EXPECT_THAT(ExecuteSum(daemon, sum), TooManyIn(place));
    }
    EXPECT_THAT(daemon.RawRpc(Path("OpenLease"), unknown), TooManyIn("OpenLeaseRequest"));
    EXPECT_THAT(
        daemon.RawRpc("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", unknown),
        StatusIs(Code::kInvalidArgument, HasSubstr("reflection may have 65536")));
  }
  EXPECT_OK(daemon.GoodCall());
}

TEST(Fields, UpToTheLimitUnknownOnesAreIgnored) {
  const TestDaemon daemon;
  const std::string most = Repeat(kUnknownField, service::kMaxRequestFields);
  EXPECT_OK(daemon.RawRpc(Path("ListDevices"), most));
  EXPECT_THAT(daemon.RawRpc(Path("ListDevices"), most + kUnknownField), TooManyIn("unknown"));
  // What an unknown field holds is not counted.
  EXPECT_OK(daemon.RawRpc(Path("ListDevices"), Nested(15, Repeat(most, 8))));
}

TEST(Fields, PlanOfEmptyOpsIsRefusedUnparsed) {
  const TestDaemon daemon;
  const int64_t before = PeakMib(daemon);
  // 16 MiB, which would parse to some 450.
  EXPECT_THAT(daemon.RawRpc(Path("CreatePlan"), Repeat(Nested(1, ""), 8 << 20)),
              TooManyIn("CreatePlanRequest's ops"));
  EXPECT_LT(PeakMib(daemon) - before, 200);
}

TEST(Compression, IsAcceptedUnlessTurnedOffAndThenNothingIsInflated) {
  EXPECT_OK(TestDaemon().RawRpc(Path("ListDevices"), Nested(15, std::string(1 << 20, 0)),
                                {.gzip = true}));
  const TestDaemon daemon({.devices = "cpu", .flags = {"--nocompression"}});
  const int64_t before = PeakMib(daemon);
  EXPECT_THAT(daemon.RawRpc(Path("ListDevices"), std::string(128 << 20, 0), {.gzip = true}),
              StatusIs(Code::kUnimplemented, HasSubstr("gzip")));
  EXPECT_LT(PeakMib(daemon) - before, 64);
  EXPECT_OK(daemon.GoodCall({.door = Door::kUnary}));
}

TEST(Scores, LimitCountsQueriesTimesKeysOfEveryIndexerOp) {
  const TestDaemon daemon({.devices = "cpu", .flags = {"--max_call_scores=32"}});
  const Region region = Must(daemon.client.CreateRegion({.bytes = 1 << 16}));
  // Zeros, in the nth part of the region.
  const auto at = [&](int n, DType dtype, auto... shape) {
    return region.View(dtype, {shape...}, n << 12);
  };
  constexpr DType kFp8 = DType::kF8E4m3fn, kF32 = DType::kF32, kI32 = DType::kI32;
  const IndexerCache cache = {at(0, DType::kU8, 1, 16, 132)};
  const Client& client = daemon.client;
  const auto top_k = [&](int64_t keys, const CallOptions& options) {
    return client.TopKPerRowPrefill({.logits = at(1, kF32, 4, keys),
                                     .row_ends = at(2, kI32, 4),
                                     .top_k = 1,
                                     .indices = at(8, kI32, 4, 1)},
                                    options);
  };
  // Each has 4 queries.
  const std::function<Client::Result(int64_t)> ops[] = {
      [&](int64_t keys) { return top_k(keys, {}); },
      [&](int64_t keys) {
        return client.Fp8MqaLogits({.q = at(1, kFp8, 4, 1, 128),
                                    .keys = at(2, kFp8, keys, 128),
                                    .key_scales = at(3, kF32, keys),
                                    .weights = at(4, kF32, 4, 1),
                                    .row_starts = at(5, kI32, 4),
                                    .row_ends = at(6, kI32, 4),
                                    .logits = at(9, kF32, 4, keys)});
      },
      [&](int64_t keys) {
        return client.Fp8PagedMqaLogits({.q = at(1, kFp8, 2, 2, 1, 128),
                                         .cache = cache,
                                         .weights = at(2, kF32, 4, 1),
                                         .seq_lens = at(3, kI32, 2),
                                         .block_table = at(4, kI32, 2, 1),
                                         .logits = at(9, kF32, 4, keys)});
      },
      [&](int64_t keys) {
        return client.IndexerSelect({.q = at(1, kFp8, 4, 1, 128),
                                     .weights = at(2, kF32, 4, 1),
                                     .cache = cache,
                                     .block_table = at(3, kI32, 1, 1),
                                     .cu_seq_lens = at(4, kI32, 2),
                                     .seq_lens = at(5, kI32, 1),
                                     .top_k = 1,
                                     .indices = at(8, kI32, 4, 1),
                                     .max_keys = keys});
      }};
  const auto refused = [](const char* count) {
    return StatusIs(Code::kResourceExhausted,
                    AllOf(HasSubstr(count), HasSubstr("--max_call_scores")));
  };
  for (const auto& op : ops) {
    EXPECT_OK(op(8));
    EXPECT_THAT(op(9), refused("36 scores"));
  }
  Recording twice;
  for (int i = 0; i < 2; ++i) EXPECT_OK(top_k(5, {.record = &twice}));
  EXPECT_THAT(Must(client.CreatePlan(twice, 1)).Launch(1), refused("40 scores"));
}

TEST(Workers, ClientThatHasUsedItsShareIsOvertaken) {
  std::latch resume(1);
  std::atomic<int> begun = 0, others = 0;
  {
    service::Workers workers({.threads = 3, .threads_per_client = 2});
    for (int i = 0; i < 100; ++i) {
      workers.PostFor(1, [&] {
        ++begun;
        resume.wait();
      });
    }
    workers.PostFor(2, [&] { ++others; });
    workers.Post([&] { ++others; });
    EXPECT_TRUE(Eventually([&] { return others == 2 && begun == 2; }));
    resume.count_down();
  }
  EXPECT_EQ(begun, 100);
}

TEST(Workers, LeaseCannotTakeEveryThreadForLoading) {
  const TestDaemon daemon({.devices = "mock:0,cpu"});
  daemon.modules.Set("hold_store");
  std::vector<std::future<absl::Status>> loads(8);
  for (auto& load : loads)
    load = std::async(std::launch::async, [&] { return LoadOnes(daemon.client).status(); });
  EXPECT_TRUE(Eventually([&] { return daemon.CallsInFlight() == 8; }));
  EXPECT_OK(LoadOnes(daemon.Connect(), "cpu"));
  daemon.modules.Clear("hold_store");
  for (auto& load : loads) EXPECT_OK(load.get());
}

// The daemon has a mount namespace of its own, in which a file of the test's is /proc/meminfo.
TEST(Quota, RequestThatIsLargerThanTheMemoryAtTheStartIsCutOff) {
  const TempDir dir;
  const std::string meminfo = dir.path() / "meminfo", launcher = dir.path() / "launcher";
  const auto set_available = [&](int mib) {
    std::ofstream(meminfo) << "MemAvailable: " << (mib << 10) << " kB\n";
  };
  const std::string confine = absl::StrCat("#!/bin/sh\nexec unshare -Urm sh -c 'mount --bind ",
                                           meminfo, " /proc/meminfo && exec \"$@\"' sh ");
  const auto write_launcher = [&](const std::string& program) {
    WriteFile(launcher, absl::StrCat(confine, program, " \"$@\"\n"));
    std::filesystem::permissions(launcher, std::filesystem::perms::owner_all);
  };
  set_available(0);
  write_launcher("true");
  if (WaitFor(Spawn({launcher})) != 0) GTEST_SKIP() << "no user namespaces";
  write_launcher(SiblingExecutable("expertd"));

  const std::string request = Nested(15, std::string(200 << 20, 0));
  for (const int mib : {128, 4096}) {
    set_available(mib);
    const TestDaemon daemon({.executable = launcher, .devices = "cpu"});
    set_available(4096);  // So that nothing but the quota refuses it.
    const absl::Status status = daemon.RawRpc(Path("ListDevices"), request, {.lease = ""}).status();
    EXPECT_EQ(status.code(), mib == 128 ? Code::kResourceExhausted : Code::kOk) << status;
    EXPECT_TRUE(Eventually([&] { return daemon.GoodCall().ok(); }));
  }
}

}  // namespace
}  // namespace expertd::test
