// Starting and stopping: flags, sockets, signals and missing drivers.

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <future>

#include "service/memory/tickets.h"
#include "service/transport/grpc/endpoint.h"
#include "tests/service/harness.h"
#include "tests/support/checkpoint.h"

namespace expertd::test {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

auto FailsToStart(const std::string& cause) {
  return StatusIs(Code::kFailedPrecondition, HasSubstr(cause));
}

absl::StatusOr<Daemon> Launch(LaunchOptions options) {
  options.log_file = "/dev/null";
  return Daemon::Launch(options);
}

TEST(Start, BadFlagsNameTheirCause) {
  const TempDir empty;
  const std::pair<std::string, std::string> cases[] = {
      {"--devices=", "names no device"},
      {"--devices=gpu", "not a device name"},
      {"--devices=cpu,cpu", "cpu twice"},
      {"--devices=cuda:99", "cannot open cuda:99"},
      {"--cpu_isa=z80", "z80"},
      {"--dtype=f64", "f64"},
      {"--log_level=loud", "\"loud\""},
      {"--model=" + empty.path().string(), "config.json"},
      {"--module_dir=" + empty.path().string(), "there is no cpu module"},
      {"--listen=nowhere", "neither unix:PATH nor HOST:PORT"},
      {"--listen=127.0.0.1:65536", "neither unix:PATH nor HOST:PORT"},
      {"--listen=0.0.0.0:0", "--insecure"},
      {"--listen=unix:" + (empty.path() / std::string(108, 'x')).string(), "the limit is 104"},
      {"--log_format=xml", "\"xml\""},
      {"--socket_group=no such group", "no such group"},
      {"--max_request_mib=257", "--max_request_mib is 257"},
      {"--tls_cert=cert.pem", "both --tls_cert and --tls_key"},
      {"stray", "unexpected argument"}};
  for (const auto& [flag, cause] : cases) {
    EXPECT_THAT(Launch({.devices = "cpu", .flags = {flag}}), FailsToStart(cause)) << flag;
  }
}

TEST(Start, DescribeNeedsNoDevice) {
  const TempDir model;
  const std::vector<std::string> words = {SiblingExecutable("expertd"), "--devices=cuda:99",
                                          "--model=" + model.path().string(), "--describe"};
  EXPECT_NE(WaitFor(Spawn(words)), 0);
  WriteCheckpoint(model.path(), Qwen3Moe());
  EXPECT_EQ(WaitFor(Spawn(words)), 0);
}

TEST(Start, NamedDeviceNeedsItsDriver) {
  const Modules modules;
  modules.Set("no_driver");
  fs::rename(modules.path() / "libexpertd_mock.so", modules.path() / "libexpertd_cuda.so");
  EXPECT_THAT(Launch({.devices = "cuda:0", .flags = {modules.flag()}}),
              FailsToStart("the driver is missing"));
}

TEST(Start, DeviceThatFailsItsProbeIsNeverServed) {
  const Modules modules;
  modules.Set("fail_launch");
  EXPECT_THAT(Launch({.devices = "cpu,mock:0", .flags = {modules.flag()}}),
              FailsToStart("mock:0 failed its probe: "));
}

TEST(Start, StaleSocketIsReplacedButNeverALiveOne) {
  const TempDir dir;
  const fs::path path = dir.path() / "new folder/d.sock";
  const LaunchOptions options = {.devices = "cpu", .listen = {"unix:" + path.string()}};
  Daemon first = Must(Launch(options));
  EXPECT_EQ(fs::status(path).permissions(), fs::perms(0660));
  EXPECT_EQ(fs::status(path.string() + ".fd").permissions(), fs::perms(0660));
  EXPECT_THAT(Launch(options), FailsToStart("in use"));
  EXPECT_OK(Must(Client::Connect({options.listen[0]})).CreateRegion({.bytes = 1}));

  kill(first.pid(), SIGKILL);
  EXPECT_FALSE(first.Stop().ok());
  ASSERT_TRUE(fs::exists(path));
  EXPECT_OK(Must(Launch(options)).Stop());
  EXPECT_TRUE(fs::is_empty(path.parent_path()));

  WriteFile(path, "precious");
  EXPECT_THAT(Launch(options), FailsToStart("not a socket"));
  EXPECT_EQ(ReadFile(path), "precious");
}

TEST(Start, PathIsNotFreeUntilAStoppingDaemonHasRemovedItsSockets) {
  const TempDir dir;
  const LaunchOptions options = {.devices = "cpu",
                                 .listen = {"unix:" + (dir.path() / "d.sock").string()}};
  {
    // As a daemon that has stopped serving, and is still freeing its model.
    const auto endpoints = Must(service::Endpoint::Claim({.addresses = options.listen}));
    service::Tickets tickets;
    EXPECT_OK(service::TicketServer(endpoints[0].ticket_listener(), tickets).Start());
    EXPECT_THAT(Launch(options), FailsToStart("in use"));
  }
  const Daemon successor = Must(Launch(options));
  EXPECT_OK(Must(Client::Connect({options.listen[0]})).CreateRegion({.bytes = 1}));
}

TEST(Start, PortZeroIsResolvedAndAPortIsNeverShared) {
  const Daemon daemon = Must(Launch({.devices = "cpu", .listen = {"127.0.0.1:0"}}));
  const std::string address = daemon.addresses().at(1);
  EXPECT_OK(Must(Client::Connect({address})).CheckHealth());
  EXPECT_THAT(Launch({.devices = "cpu", .listen = {address}}), FailsToStart("cannot listen"));
}

TEST(Start, HostNamesAndWildcardsAreListenedOn) {
  for (const std::string host : {"localhost", "0.0.0.0", "[::]"}) {
    const Daemon daemon =
        Must(Launch({.devices = "cpu", .listen = {host + ":0"}, .flags = {"--insecure"}}));
    const std::string address = daemon.addresses().at(1);
    ASSERT_THAT(address, testing::StartsWith(host));
    EXPECT_OK(Must(Client::Connect({"127.0.0.1" + address.substr(host.size())})).CheckHealth());
  }
}

TEST(Stop, SignalLetsCallsInFlightFinishAndRefusesNewOnes) {
  for (const int signal : {SIGTERM, SIGINT}) {
    TestDaemon daemon({.devices = "mock:0,cpu", .flags = {"--stop_seconds=100"}});
    const Region region = Must(daemon.client.CreateRegion({.bytes = 1}));
    daemon.modules.Set("hold_wait");
    auto held = std::async([&] { return daemon.GoodCall(); });
    EXPECT_TRUE(daemon.modules.Await("launch"));
    kill(daemon.process.pid(), signal);
    EXPECT_TRUE(Eventually([&] { return !daemon.client.CheckHealth().ok(); }));
    EXPECT_THAT(daemon.GoodCall({.device = "cpu"}),
                StatusIs(Code::kUnavailable, HasSubstr("stopping")));
    daemon.modules.Clear("hold_wait");
    EXPECT_OK(held.get());
    EXPECT_OK(daemon.process.Stop());
  }
}

TEST(Stop, SignalEndsADescriptionThatWaitsForAFile) {
  const TempDir model;
  fs::create_directory(model.path() / "snapshots");
  fs::create_directory(model.path() / "refs");
  const fs::path revision = model.path() / "refs/main";
  ASSERT_EQ(mkfifo(revision.c_str(), 0600), 0);
  const pid_t pid =
      Spawn({SiblingExecutable("expertd"), "--model=" + model.path().string(), "--describe"});
  {
    const std::ofstream writer(revision);  // Opens once the daemon is reading.
    kill(pid, SIGTERM);
  }
  EXPECT_EQ(WTERMSIG(WaitFor(pid)), SIGTERM);
}

TEST(Stop, LoadThatIsStuckDoesNotPreventAStop) {
  const Modules modules;
  WriteCheckpoint(modules.path() / "model", Qwen3Moe());
  modules.Set("hold_store");
  const pid_t pid =
      Spawn({SiblingExecutable("expertd"), modules.flag(), "--devices=mock:0", "--log_level=off",
             "--stop_seconds=0", "--listen=unix:" + (modules.path() / "d.sock").string(),
             "--model=" + (modules.path() / "model").string()});
  EXPECT_TRUE(modules.Await("store"));
  kill(pid, SIGTERM);
  int status = 0;
  EXPECT_TRUE(Eventually([&] { return waitpid(pid, &status, WNOHANG) == pid; }));
  EXPECT_EQ(WEXITSTATUS(status), 1);
}

TEST(Stop, ParentThatLeavesEndsTheLoad) {
  const Modules modules;
  constexpr int kExperts = 64;  // More than the threads that store them.
  WriteCheckpoint(modules.path() / "model", Qwen3Moe({.experts = kExperts}));
  modules.Set("hold_store");
  // Giving up on a launch would kill the daemon, so the parent's socket is this test's own.
  int ends[2];
  ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
  fcntl(ends[0], F_SETFD, FD_CLOEXEC);
  const pid_t pid = Spawn({SiblingExecutable("expertd"), modules.flag(), "--devices=mock:0",
                           "--log_level=off", "--parent_fd=" + std::to_string(ends[1]),
                           "--listen=unix:" + (modules.path() / "d.sock").string(),
                           "--model=" + (modules.path() / "model").string()});
  close(ends[1]);
  EXPECT_TRUE(modules.Await("store"));
  close(ends[0]);
  modules.Clear("hold_store");
  EXPECT_EQ(WaitFor(pid), 0);
  EXPECT_LE(modules.Count("store"), 16);  // At most one for each thread.
  EXPECT_FALSE(fs::exists(modules.path() / "d.sock.fd"));
}

}  // namespace
}  // namespace expertd::test
