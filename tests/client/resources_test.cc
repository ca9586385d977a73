// The client's threads, when none can start, and its buffers, when they are idle.

#include <pthread.h>
#include <unistd.h>

#include <fstream>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "tests/service/harness.h"
#include "tests/support/checkpoint.h"

namespace expertd::test {
namespace {

using testing::HasSubstr;

// While it lives no thread can start, since no address space has room for its stack.
class NoNewThreads {
 public:
  NoNewThreads() {
    pthread_getattr_default_np(&usual_);
    pthread_attr_t huge;
    pthread_attr_init(&huge);
    pthread_attr_setstacksize(&huge, size_t{1} << 60);
    pthread_setattr_default_np(&huge);
    pthread_attr_destroy(&huge);
  }
  ~NoNewThreads() {
    pthread_setattr_default_np(&usual_);
    pthread_attr_destroy(&usual_);
  }

 private:
  pthread_attr_t usual_;
};

// Sums one slot, so that the result is a copy of `x`.
absl::Status Echo(const Client& client, const std::vector<float>& x, std::vector<float>& out) {
  const int64_t rows = std::ssize(x) / 1024;
  return client
      .MoeSum({.x = Tensor::Host(x.data(), DType::kF32, {rows, 1, 1024}),
               .out = Tensor::Host(out.data(), DType::kF32, {rows, 1024})})
      .status();
}

int64_t ResidentBytes() {
  int64_t size = 0, resident = 0;
  std::ifstream("/proc/self/statm") >> size >> resident;
  return resident * sysconf(_SC_PAGESIZE);
}

class TwoShards : public testing::Test {
 protected:
  TwoShards() {
    WriteCheckpoint(dir.path(), DeepseekV3());
    for (int index = 0; Daemon & shard : shards) {
      shard = Must(Daemon::Launch({.devices = "cpu",
                                   .model = dir.path(),
                                   .flags = {absl::StrCat("--shard=", index++, "/2")},
                                   .log_file = dir.path() / "log"}));
    }
    options.address = absl::StrCat(shards[0].address(), ",", shards[1].address());
  }

  // The shared experts and both shards each have a part of it.
  static std::vector<float> Layer(const Client& client) {
    constexpr int64_t kRows = 64, kHidden = 64;
    std::vector<uint16_t> x(kRows * kHidden);
    for (size_t i = 0; i < x.size(); ++i) x[i] = 0x3f00 + i * 37 % 251 + (i % 3 == 0 ? 0x8000 : 0);
    std::vector<float> out(x.size());
    EXPECT_OK(client.MoeLayer({.layer = {.layer = 1},
                               .x = Tensor::Host(x.data(), DType::kBf16, {kRows, kHidden}),
                               .out = Tensor::Host(out.data(), DType::kF32, {kRows, kHidden})}));
    return out;
  }

  const TempDir dir;
  Daemon shards[2];
  ClientOptions options;
};

TEST_F(TwoShards, CallNeedsNoNewThread) {
  const std::vector<float> expected = Layer(Must(Client::Connect(options)));
  const Client client = Must(Client::Connect(options));
  const NoNewThreads limit;
  for (int i = 0; i < 3; ++i) EXPECT_EQ(Layer(client), expected);
}

TEST_F(TwoShards, ConnectSaysThatNoThreadCanStart) {
  const Client first = Must(Client::Connect(options));  // gRPC starts its own threads.
  const NoNewThreads limit;
  EXPECT_THAT(Client::Connect(options),
              StatusIs(Code::kResourceExhausted, HasSubstr("cannot start a thread")));
}

TEST(LargeInlineCall, NeedsNoNewThread) {
  const TestDaemon daemon;
  std::vector<float> x(1 << 20), out(x.size());
  std::iota(x.begin(), x.end(), 0);
  const NoNewThreads limit;
  EXPECT_OK(Echo(daemon.client, x, out));
  EXPECT_TRUE(out == x);
}

TEST(LargeInlineCall, LeavesNoBufferForGood) {
  constexpr int64_t kBytes = 64 << 20;
  const TestDaemon daemon;
  const std::vector<float> x(kBytes / sizeof(float), 1);
  std::vector<float> out(1024, 1);
  const int64_t before = ResidentBytes();
  // The call is refused for its shapes, so only the request is large.
  EXPECT_THAT(daemon.client.MoeSum({.x = Tensor::Host(x.data(), DType::kF32, {16384, 1, 1024}),
                                    .out = Tensor::Host(out.data(), DType::kF32, {1, 1024})}),
              StatusIs(Code::kInvalidArgument, HasSubstr("out")));
  EXPECT_TRUE(Eventually([&] { return ResidentBytes() < before + kBytes / 2; }));
}

}  // namespace
}  // namespace expertd::test
