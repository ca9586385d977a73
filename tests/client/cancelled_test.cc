// A stopping gRPC server cancels the calls that it has not taken yet. This one cancels them all.

#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/server_builder.h>

#include <list>
#include <mutex>

#include "expertd/client.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

namespace expertd::test {
namespace {

class Canceller : public grpc::CallbackGenericService {
  struct Reactor : grpc::ServerGenericBidiReactor {
    Reactor() { Finish(grpc::Status::CANCELLED); }
    void OnDone() override {}
  };

  grpc::ServerGenericBidiReactor* CreateReactor(grpc::GenericCallbackServerContext*) override {
    const std::lock_guard lock(mutex_);
    return &reactors_.emplace_back();
  }

  std::mutex mutex_;
  std::list<Reactor> reactors_;  // Kept, as ThreadSanitizer cannot see gRPC pass one on.

 public:
  ~Canceller() override {
    const std::lock_guard lock(mutex_);
    reactors_.clear();
  }
};

TEST(CancelledByTheDaemon, IsUnavailable) {
  const TempDir dir;
  const std::string address = "unix:" + (dir.path() / "socket").string();
  Canceller service;
  const auto server = grpc::ServerBuilder()
                          .AddListeningPort(address, grpc::InsecureServerCredentials())
                          .RegisterCallbackGenericService(&service)
                          .BuildAndStart();
  ASSERT_OK_AND_ASSIGN(const Client client, Client::Connect({.address = address, .lease = false}));
  EXPECT_THAT(client.ListDevices().status(),
              StatusIs(absl::StatusCode::kUnavailable, testing::HasSubstr(address)));
}

}  // namespace
}  // namespace expertd::test
