// The C++ client against a real daemon. The conformance table checks the ops' results.

#include "expertd/client.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <numeric>
#include <thread>

#include "absl/time/clock.h"
#include "client/cpp/ordered/stream_channels.h"
#include "client/cpp/transport/connection.h"
#include "expertd/daemon.h"
#include "expertd/v1/memory.pb.h"
#include "kernels/abi/base/half.h"
#include "tests/support/checkpoint.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

namespace expertd::test {
namespace {

using ::testing::_;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;
using enum absl::StatusCode;
using enum DType;

constexpr float kLogits[] = {0, 3, 1, 2, 9, 8, 7, 6};

absl::StatusOr<std::array<int32_t, 4>> TopTwo(const Client& client, const Tensor& logits,
                                              const CallOptions& options = {}) {
  std::array<int32_t, 4> ids = {};
  const Client::Result result = client.TopkSoftmax(
      {.logits = logits, .k = 2, .topk_ids = Tensor::Host(ids.data(), kI32, {2, 2})}, options);
  if (!result.ok()) return result.status();
  return ids;
}

Tensor HostLogits() { return Tensor::Host(kLogits, kF32, {2, 4}); }

#define EXPECT_TOP_TWO(client, logits)                            \
  do {                                                            \
    ASSERT_OK_AND_ASSIGN(const auto ids, TopTwo(client, logits)); \
    EXPECT_THAT(ids, ElementsAre(1, 3, 0, 1));                    \
  } while (false)

class ClientTest : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_OK_AND_ASSIGN(daemon_, Daemon::Launch({.devices = "cpu",
                                                  .listen = {"127.0.0.1:0"},
                                                  .flags = {"--log_level=error"}}));
    ASSERT_OK_AND_ASSIGN(client_, Client::Connect({.address = daemon_.address()}));
  }

  absl::StatusOr<Client> OverTcp() const {
    return Client::Connect({.address = daemon_.addresses().at(1)});
  }

  // Returns once the daemon has stopped running.
  void Freeze() const {
    kill(daemon_.pid(), SIGSTOP);
    waitpid(daemon_.pid(), nullptr, WUNTRACED);
  }
  void Thaw() const { kill(daemon_.pid(), SIGCONT); }

  Daemon daemon_;
  Client client_;
};

TEST_F(ClientTest, ReportsHealthDevicesAndKernels) {
  EXPECT_OK(client_.CheckHealth());
  ASSERT_OK_AND_ASSIGN(const DeviceList list, client_.ListDevices());
  ASSERT_EQ(list.devices.size(), 1);
  EXPECT_EQ(list.devices[0].name, "cpu");
  ASSERT_OK_AND_ASSIGN(const CallReport report,
                       client_.TopkSoftmax({.logits = HostLogits(), .k = 1}, {.report = true}));
  EXPECT_EQ(report.device, "cpu");
  EXPECT_THAT(report.kernels, Not(IsEmpty()));
}

TEST_F(ClientTest, HostTensorsMayHaveAnyStrides) {
  const float columns_last_first[] = {2, 6, 1, 7, 3, 8, 0, 9};
  std::array<int32_t, 6> ids;
  ids.fill(-7);
  ASSERT_OK(
      client_.TopkSoftmax({.logits = Tensor::Host(columns_last_first + 6, kF32, {2, 4}, {1, -2}),
                           .k = 2,
                           .topk_ids = Tensor::Host(ids.data(), kI32, {2, 2}, {3, 1})}));
  EXPECT_THAT(ids, ElementsAre(1, 3, -7, 0, 1, -7));
}

TEST_F(ClientTest, RefusesHostTensorsThatCannotBeSent) {
  const auto send = [&](const Tensor& logits) { return TopTwo(client_, logits); };
  EXPECT_THAT(send(Tensor::Host(nullptr, kF32, {2, 4})),
              StatusIs(kInvalidArgument, "logits has neither a region nor data"));
  EXPECT_THAT(send(Tensor::Host(kLogits, kF32, {-2, 4})),
              StatusIs(kInvalidArgument, HasSubstr("shape [-2,4]")));
  EXPECT_THAT(send(Tensor::Host(kLogits, kF32, {INT64_MAX, 4})),
              StatusIs(kInvalidArgument, HasSubstr("impossible shape")));
  EXPECT_THAT(send(Tensor::Host(kLogits, kF32, {2, 4}, {1})),
              StatusIs(kInvalidArgument, HasSubstr("1 strides")));
  EXPECT_THAT(send(Tensor::Host(kLogits, DType{99}, {2, 4})),
              StatusIs(kInvalidArgument, HasSubstr("dtype 99")));
  EXPECT_THAT(send(Tensor::Host(kLogits, kF32, {1 << 20, 128}, {0, 0})),
              StatusIs(kResourceExhausted, HasSubstr("268435456")));
}

TEST_F(ClientTest, AMappedRegionIsTheDaemonsMemory) {
  ASSERT_OK_AND_ASSIGN(const Region region, client_.CreateRegion({.bytes = 100}));
  ASSERT_OK(region.Write(4, kLogits, sizeof kLogits));
  EXPECT_EQ(static_cast<float*>(region.data())[2], 3);
  ASSERT_OK(client_.CopyRegion(region.At(40), region.At(4), sizeof kLogits));
  EXPECT_TOP_TWO(client_, region.View(kF32, {2, 4}, 40));
  EXPECT_THAT(region.Write(99, kLogits, 2), StatusIs(kInvalidArgument, HasSubstr("100 bytes")));
}

TEST_F(ClientTest, ARemoteRegionIsCopiedInSeveralMessages) {
  ASSERT_OK_AND_ASSIGN(const Client remote, OverTcp());
  EXPECT_THAT(remote.CreateRegion({.bytes = 8}),
              StatusIs(kFailedPrecondition, HasSubstr("Unix socket")));
  std::vector<int32_t> written(5 << 20);
  std::iota(written.begin(), written.end(), 0);
  const uint64_t bytes = written.size() * 4;
  ASSERT_OK_AND_ASSIGN(const Region region,
                       remote.CreateRegion({.bytes = bytes + 3, .map = false}));
  ASSERT_OK(region.Write(3, written.data(), bytes));
  std::vector<int32_t> read(written.size());
  ASSERT_OK(region.Read(3, read.data(), bytes));
  EXPECT_TRUE(read == written);
}

TEST_F(ClientTest, HandlesReleaseWhatTheyOwn) {
  ASSERT_OK_AND_ASSIGN(Region region, client_.CreateRegion({.bytes = 32}));
  const Tensor view = region.View(kF32, {2, 4});
  Region moved = std::move(region);
  EXPECT_OK(TopTwo(client_, view));
  ASSERT_OK_AND_ASSIGN(const Client other, OverTcp());
  EXPECT_THAT(TopTwo(other, view), StatusIs(kNotFound, _));
  moved = Region();
  EXPECT_THAT(TopTwo(client_, view), StatusIs(kNotFound, _));
}

TEST_F(ClientTest, LoadsWeightsTooLargeToSendInline) {
  constexpr int64_t kExperts = 5, kWidth = 1024;
  std::vector<uint16_t> ones(kExperts * 2 * kWidth * kWidth);
  std::fill(ones.end() - 2 * kWidth * kWidth, ones.end(), FloatToBf16(1.0f / kWidth));
  const std::vector<uint16_t> x(kWidth, FloatToBf16(16));
  const float weight = 1;
  const int32_t last = kExperts - 1;
  ASSERT_OK_AND_ASSIGN(Client remote, OverTcp());
  for (const Client* client : {&client_, &remote}) {
    const Tensor w2 = Tensor::Host(ones.data(), kBf16, {kExperts, kWidth, kWidth},
                                   {2 * kWidth * kWidth, kWidth, 1});
    ASSERT_OK_AND_ASSIGN(
        Experts experts,
        client->LoadExperts(
            {.w13 = Tensor::Host(ones.data(), kBf16, {kExperts, 2 * kWidth, kWidth}), .w2 = w2}));
    EXPECT_EQ(experts.info().intermediate, kWidth);
    std::vector<float> out(kWidth);
    const FusedMoeArgs args = {.experts = experts.handle(),
                               .x = Tensor::Host(x.data(), kBf16, {1, kWidth}),
                               .topk_weights = Tensor::Host(&weight, kF32, {1, 1}),
                               .topk_ids = Tensor::Host(&last, kI32, {1, 1}),
                               .out = Tensor::Host(out.data(), kF32, {1, kWidth})};
    ASSERT_OK(client->FusedMoe(args));
    EXPECT_THAT(out, Each(testing::FloatNear(16 * 16, 0.01)));
    EXPECT_OK(experts.Release());
    EXPECT_THAT(client->FusedMoe(args), StatusIs(kNotFound, _));
  }
}

TEST_F(ClientTest, AClosedClientRefusesCallsAndItsRegionsStayAddressable) {
  ASSERT_OK_AND_ASSIGN(Region region, client_.CreateRegion({.bytes = 32}));
  static_cast<char*>(region.data())[31] = 7;
  ASSERT_OK(region.Unshare());
  client_.Close();
  EXPECT_THAT(TopTwo(client_, HostLogits()), StatusIs(kFailedPrecondition, HasSubstr("closed")));
  EXPECT_THAT(Client().ListModels(), StatusIs(kFailedPrecondition, HasSubstr("closed")));
  EXPECT_OK(daemon_.Stop());
  EXPECT_EQ(static_cast<char*>(region.data())[31], 7);
}

TEST_F(ClientTest, AReplyThatCannotBeParsedIsAnError) {
  ASSERT_OK_AND_ASSIGN(const auto connection,
                       Connection::Open({.address = daemon_.address()}, CudaStreamChannels::Make));
  v1::CreateRegionRequest create;
  create.set_bytes(1);
  v1::CreateRegionResponse created;
  ASSERT_OK(CallDaemon(connection.get(), "CreateRegion", create, &created, {}));
  v1::ReadRegionRequest read;
  read.mutable_from()->set_region(created.region());
  read.set_bytes(1);
  v1::ReadRegionRequest other;  // Its first field is a message, and one zero byte is none.
  EXPECT_THAT(CallDaemon(connection.get(), "ReadRegion", read, &other, {}),
              StatusIs(kInternal, HasSubstr("ReadRegion cannot be parsed")));
}

TEST_F(ClientTest, ADeadDaemonIsUnavailable) {
  ASSERT_OK_AND_ASSIGN(Region region, client_.CreateRegion({.bytes = 32}));
  kill(daemon_.pid(), SIGKILL);
  EXPECT_THAT(daemon_.Stop(), StatusIs(kInternal, HasSubstr("signal 9")));
  EXPECT_THAT(TopTwo(client_, HostLogits()), StatusIs(kUnavailable, HasSubstr(daemon_.address())));
  EXPECT_THAT(region.Release(), StatusIs(kUnavailable, _));
  EXPECT_THAT(Client::Connect({.address = daemon_.address()}), StatusIs(kUnavailable, _));
}

TEST_F(ClientTest, AStuckDaemonMeetsDeadlines) {
  Freeze();
  EXPECT_THAT(TopTwo(client_, HostLogits(), {.timeout = absl::Milliseconds(20)}),
              StatusIs(kDeadlineExceeded, _));
  EXPECT_THAT(
      Client::Connect({.address = daemon_.address(), .connect_timeout = absl::Milliseconds(20)}),
      StatusIs(kDeadlineExceeded, _));
  Thaw();
  EXPECT_TOP_TWO(client_, HostLogits());
  Freeze();
  EXPECT_THAT(daemon_.Stop(absl::Milliseconds(20)), StatusIs(kDeadlineExceeded, _));
}

TEST_F(ClientTest, CloseEndsTheCallsOfOtherThreads) {
  std::atomic<int> calls = 0;
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      auto ids = TopTwo(client_, HostLogits());
      for (; ids.ok(); ids = TopTwo(client_, HostLogits())) {
        EXPECT_THAT(*ids, ElementsAre(1, 3, 0, 1));
        ++calls;
      }
      EXPECT_THAT(ids, StatusIs(kFailedPrecondition, HasSubstr("closed")));
    });
  }
  while (calls < 200 && !HasFailure()) absl::SleepFor(absl::Milliseconds(1));
  Freeze();
  client_.Close();
  threads.clear();
  Thaw();
}

TEST_F(ClientTest, CloseEndsTheWaitForARegionsDescriptor) {
  // In place of the socket that hands out descriptors, one that never answers.
  sockaddr_un address = {.sun_family = AF_UNIX};
  const std::string path = daemon_.address().substr(std::size("unix")) + ".fd";
  path.copy(address.sun_path, sizeof address.sun_path - 1);
  const int listener = socket(AF_UNIX, SOCK_SEQPACKET, 0);
  ASSERT_EQ(unlink(path.c_str()), 0);
  ASSERT_EQ(bind(listener, reinterpret_cast<sockaddr*>(&address), sizeof address), 0);
  ASSERT_EQ(listen(listener, 1), 0);

  std::jthread caller([&] {
    EXPECT_THAT(client_.CreateRegion({.bytes = 32}, absl::Seconds(30)),
                StatusIs(kFailedPrecondition, HasSubstr("closed")));
  });
  const int accepted = accept(listener, nullptr, nullptr);
  client_.Close();
  caller.join();
  close(accepted);
  close(listener);
}

TEST_F(ClientTest, AForkedChildIsRefusedAndHarmsNothing) {
  ASSERT_OK_AND_ASSIGN(Region region, client_.CreateRegion({.bytes = 32}));
  ASSERT_OK(region.Write(0, kLogits, sizeof kLogits));
  const pid_t child = fork();
  if (child == 0) {
    const bool refused = absl::IsFailedPrecondition(client_.CheckHealth()) &&
                         absl::IsFailedPrecondition(OverTcp().status());
    region = Region();
    client_ = Client();
    daemon_ = Daemon();
    _exit(refused ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_TOP_TWO(client_, region.View(kF32, {2, 4}));
}

TEST(DaemonTest, ServesAModelAndLeavesNothingBehind) {
  const TempDir dir;
  const auto folder = dir.path() / "a model; $(x)";
  WriteCheckpoint(folder, DeepseekV3());
  ASSERT_OK_AND_ASSIGN(
      Daemon daemon,
      Daemon::Launch({.devices = "cpu", .model = folder, .log_file = dir.path() / "log"}));
  ASSERT_OK_AND_ASSIGN(const Client client,
                       Client::Connect({.address = daemon.address(), .lease = false}));
  ASSERT_OK_AND_ASSIGN(const std::vector<ModelInfo> models, client.ListModels());
  EXPECT_EQ(models.at(0).family, "deepseek_v3");
  EXPECT_EQ(models.at(0).layers.at(0).layer, 1);
  EXPECT_EQ(models.at(0).layers.at(0).experts.dtype, kBf16);

  const auto sockets = std::filesystem::path(daemon.address().substr(5)).parent_path();
  EXPECT_EQ(status(sockets).permissions(), std::filesystem::perms::owner_all);
  EXPECT_OK(daemon.Stop());
  EXPECT_FALSE(exists(sockets));
  EXPECT_THAT(ReadFile(dir.path() / "log"), HasSubstr("cpu"));
}

TEST(DaemonTest, SaysWhyItCouldNotStart) {
  const TempDir dir;
  const std::string log = dir.path() / "log";
  EXPECT_THAT(Daemon::Launch({.executable = dir.path() / "absent"}),
              StatusIs(kNotFound, HasSubstr("absent")));
  EXPECT_THAT(Daemon::Launch({.devices = "cpu", .model = dir.path(), .log_file = log}),
              StatusIs(kFailedPrecondition, HasSubstr("config.json")));
  EXPECT_THAT(Daemon::Launch({.flags = {"--no_such_flag"}, .log_file = log}),
              StatusIs(kFailedPrecondition, HasSubstr("status 1")));
  EXPECT_THAT(Daemon::Launch({.log_file = log, .timeout = absl::ZeroDuration()}),
              StatusIs(kDeadlineExceeded, _));
  EXPECT_THAT(Daemon::Launch({.log_file = log, .cancelled = [] { return true; }}),
              StatusIs(kCancelled, _));
}

TEST(AddressTest, DefaultsFollowTheEnvironment) {
  setenv("EXPERTD_ADDRESS", "unix:/a", 1);
  setenv("XDG_RUNTIME_DIR", "/b", 1);
  EXPECT_EQ(DefaultAddress(), "unix:/a");
  unsetenv("EXPERTD_ADDRESS");
  EXPECT_EQ(DefaultAddress(), "unix:/b/expertd/expertd.sock");
  unsetenv("XDG_RUNTIME_DIR");
  EXPECT_EQ(DefaultAddress(), "unix:/run/expertd/expertd.sock");
}

TEST(AddressTest, APathIsLiteral) {
  const TempDir dir;
  const std::string address = "unix:" + (dir.path() / "a%41?b#c").string();
  ASSERT_OK_AND_ASSIGN(
      const Daemon daemon,
      Daemon::Launch({.devices = "cpu", .listen = {address}, .flags = {"--log_level=error"}}));
  ASSERT_OK_AND_ASSIGN(const Client client, Client::Connect({.address = address}));
  EXPECT_OK(client.CreateRegion({.bytes = 1}));
}

TEST(AddressTest, ABarePathGetsAdvice) {
  const TempDir dir;
  EXPECT_THAT(Client::Connect({.address = dir.path() / "socket"}),
              StatusIs(kInvalidArgument, HasSubstr("write unix:")));
}

}  // namespace
}  // namespace expertd::test
