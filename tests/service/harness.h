// A private daemon with a client, and raw RPCs for what the client cannot express.

#ifndef EXPERTD_TESTS_SERVICE_HARNESS_H_
#define EXPERTD_TESTS_SERVICE_HARNESS_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "expertd/client.h"
#include "expertd/daemon.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

namespace grpc {
class Channel;
}

namespace expertd::test {

using Code = absl::StatusCode;

// Throws on an error, which fails the test.
template <typename T>
T Must(absl::StatusOr<T> result) {
  if (!result.ok()) throw std::runtime_error(result.status().ToString());
  return *std::move(result);
}

// Whether `condition` comes true within a minute.
bool Eventually(const std::function<bool()>& condition);

// Runs a program. WaitFor returns its status as waitpid gives it.
pid_t Spawn(std::vector<std::string> words);
int WaitFor(pid_t pid);

struct RpcOptions {
  std::optional<std::string> lease;  // By default the client's.
  absl::Duration timeout = absl::Minutes(2);
  std::optional<absl::Duration> cancel_after;
  bool gzip = false;
};

// A folder of modules with the CPU's and the mock GPU's, which files in it control.
class Modules {
 public:
  Modules();

  std::string flag() const { return "--module_dir=" + dir_.path().string(); }
  const std::filesystem::path& path() const { return dir_.path(); }

  // tests/service/mock_gpu.cc lists the switches and the events.
  void Set(const std::string& name) const { WriteFile(path() / name, ""); }
  void Clear(const std::string& name) const { std::filesystem::remove(path() / name); }
  // Puts the mock GPU in the CUDA module's place.
  void MockCuda() const;
  int Count(const std::string& event) const;
  bool Await(const std::string& event, int count = 1) const;

 private:
  TempDir dir_;
};

// Unless it was stopped before, the daemon must stop cleanly when this goes.
class TestDaemon {
 public:
  explicit TestDaemon(LaunchOptions options = {.devices = "cpu"});
  ~TestDaemon();

  Client Connect() const { return Must(Client::Connect({.address = process.address()})); }

  // A method of expertd.v1.Expertd, with both messages in Protobuf's text format.
  absl::StatusOr<std::string> Rpc(const std::string& method, const std::string& request,
                                  const RpcOptions& options = {}) const;
  // Any method, such as "/grpc.health.v1.Health/Check", with both messages as bytes.
  absl::StatusOr<std::string> RawRpc(const std::string& path, const std::string& request,
                                     const RpcOptions& options = {}) const;

  // Routes one row inline and checks the answer.
  absl::Status GoodCall(const CallOptions& options = {}) const;

  // Of a resource such as "rings", by all clients.
  int Used(const std::string& resource) const;
  int CallsInFlight() const { return Used("calls"); }
  std::string Log() const { return ReadFile(modules.path() / "log"); }
  // The host regions, or the rings, that the daemon has mapped.
  int MappedRegions(const std::string& label = "expertd-region") const;

  Modules modules;
  Daemon process;
  Client client;

 private:
  std::shared_ptr<grpc::Channel> channel_;
};

// Two experts with H = 16 and I = 8, whose weights are all 1.
absl::StatusOr<Experts> LoadOnes(const Client& client, const std::string& device = "");

// What the ticket socket of `address` answers: a descriptor for the caller to close, or -1.
// The connection is closed unless `kept` takes it.
int Redeem(const std::string& address, const std::string& ticket, int* kept = nullptr);

// A Protobuf field that has a length, as bytes.
std::string Nested(int field, const std::string& contents);

// The value of a scalar field in a one-line text message, without quotes.
std::string Field(const std::string& message, const std::string& name);

template <typename T>
std::vector<T> Contents(const Region& region, uint64_t offset, size_t count) {
  std::vector<T> values(count);
  EXPECT_OK(region.Read(offset, values.data(), count * sizeof(T)));
  return values;
}

template <typename T>
void Store(const Region& region, uint64_t offset, const std::vector<T>& values) {
  EXPECT_OK(region.Write(offset, values.data(), values.size() * sizeof(T)));
}

}  // namespace expertd::test

#endif  // EXPERTD_TESTS_SERVICE_HARNESS_H_
