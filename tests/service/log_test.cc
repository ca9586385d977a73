// What gRPC and Protobuf log may hold a client's text.

#include "service/observe/log.h"

#include <grpc/support/log.h>

#include <cstdlib>

#include "absl/strings/str_split.h"
#include "tests/service/harness.h"

namespace expertd::test {
namespace {

using testing::HasSubstr;

TEST(Log, MessageOfGrpcStaysOnItsLine) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto log = [] {
    const bool started = service::StartLog("info", "text").ok();
    gpr_set_log_verbosity(GPR_LOG_SEVERITY_ERROR);
    gpr_log(GPR_ERROR, "value=%s", "a\n[error] forged\x1b[m");
    std::_Exit(started ? 0 : 1);
  };
  EXPECT_EXIT(log(), testing::ExitedWithCode(0),
              testing::EndsWith("gRPC: value=a\\n[error] forged\\x1b[m\n"));
}

TEST(Log, MessageOfProtobufIsJson) {
  const TestDaemon daemon({.devices = "cpu", .flags = {"--log_format=json", "--log_level=debug"}});
  EXPECT_THAT(daemon.RawRpc("/expertd.v1.Expertd/CreateRegion", Nested(2, "\xff\n")),
              StatusIs(Code::kInternal, HasSubstr("not a CreateRegionRequest")));
  const std::vector<std::string> lines = absl::StrSplit(daemon.Log(), '\n', absl::SkipEmpty());
  EXPECT_THAT(lines, testing::Contains(HasSubstr("CreateRegionRequest.device")));
  EXPECT_THAT(lines, testing::Each(testing::StartsWith("{\"time\":")));
}

}  // namespace
}  // namespace expertd::test
