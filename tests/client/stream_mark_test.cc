// Waiting for one stream's work and no other's, on the mock CUDA driver.

#include "client/cpp/cuda/stream_mark.h"

#include <future>

#include "client/cpp/base/interrupt.h"
#include "tests/ordered/mock_driver.h"
#include "tests/service/harness.h"

namespace expertd::test {
namespace {

// A stream that does not get past its first work until it is resumed.
struct HeldStream {
  HeldStream() {
    stream.Enqueue([resumed = resume.get_future().share()] { resumed.wait(); });
  }

  MockStream stream;
  std::promise<void> resume;  // Its end resumes the stream too.
};

TEST(StreamMark, WaitIsInterrupted) {
  HeldStream held;
  {
    const InterruptScope scope([] { return true; });
    EXPECT_THAT(AwaitStream(held.stream.handle()), StatusIs(Code::kCancelled, testing::_));
  }
  held.resume.set_value();
  EXPECT_OK(AwaitStream(held.stream.handle()));
}

TEST(StreamMark, RegionsReleaseWaitsForItsLastUseAlone) {
  const Modules modules;
  modules.MockCuda();
  const Daemon daemon = Must(Daemon::Launch(
      {.devices = "cuda:0", .flags = {modules.flag()}, .log_file = modules.path() / "log"}));
  const Client client = Must(Client::Connect({.address = daemon.address()}));
  Region region = Must(client.CreateRegion({.bytes = 1, .device = "cuda:0"}));
  std::future<absl::Status> released;
  HeldStream user, other;
  ASSERT_OK(region.NoteLastUse(user.stream.handle().handle));
  released = std::async(std::launch::async, [&] { return region.Release(); });
  EXPECT_EQ(released.wait_for(std::chrono::milliseconds(200)), std::future_status::timeout);
  user.resume.set_value();
  EXPECT_EQ(released.wait_for(std::chrono::minutes(1)), std::future_status::ready);
}

}  // namespace
}  // namespace expertd::test
