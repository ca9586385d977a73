// A ring as a client in any language would use it, and misuse it.

#include "proto/expertd/v1/ring.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <random>

#include "absl/strings/str_cat.h"
#include "expertd/v1/execute.pb.h"
#include "google/protobuf/text_format.h"
#include "tests/service/harness.h"

namespace expertd::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class RawRing {
 public:
  RawRing(const TestDaemon& daemon, v1::RingLayout sizes) : layout(sizes) {
    v1::CreateRingRequest request;
    request.set_cells(layout.cells);
    request.set_entries(layout.entries);
    request.set_message_bytes(layout.message_bytes);
    v1::CreateRingResponse response;
    response.ParseFromString(
        Must(daemon.RawRpc("/expertd.v1.Expertd/CreateRing", request.SerializeAsString())));
    const int fd = Redeem(daemon.process.address(), response.ticket(), &socket_);
    layout.base = static_cast<char*>(
        mmap(nullptr, layout.bytes(), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0));
    close(fd);
  }
  ~RawRing() {
    munmap(layout.base, layout.bytes());
    close(socket_);
  }

  // `text` is an ExecuteRequest.
  void Fill(uint32_t entry, const std::string& text) const {
    v1::ExecuteRequest request;
    ASSERT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &request));
    request.SerializeToArray(layout.entry(entry).request(), layout.message_bytes);
    layout.entry(entry).request_bytes = request.ByteSizeLong();
  }

  void Ring() const { send(socket_, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL); }

  void Post(uint32_t entry) {
    layout.cell(posted_++ % layout.cells).state = entry + 1;
    if (layout.header().daemon_asleep != 0) Ring();
  }

  // The answer to the oldest call.
  absl::Status Take() {
    v1::RingCell& cell = layout.cell(taken_++ % layout.cells);
    EXPECT_TRUE(Eventually([&] { return cell.state >= v1::RingCell::kAnswered; }));
    v1::ExecuteResponse response;
    EXPECT_TRUE(response.ParseFromArray(cell.reply(), cell.state - v1::RingCell::kAnswered));
    return {static_cast<Code>(response.code()), response.message()};
  }

  absl::Status Call(uint32_t entry) {
    Post(entry);
    return Take();
  }

  v1::RingLayout layout;

 private:
  int socket_ = -1;
  uint32_t posted_ = 0;
  uint32_t taken_ = 0;
};

class Rings : public testing::Test {
 protected:
  // Doubles the float at `from` into `to`.
  std::string Double(int from, int to, const char* device = "cpu") const {
    const auto at = [&](int index) {
      return absl::StrCat(" region {region: ", region.id(), " offset: ", 4 * index, "}} ");
    };
    return absl::StrCat("op {moe_sum {scale: 2 options {device: '", device,
                        "'} x {dtype: 1 shape: [1,1,1]", at(from), "out {dtype: 1 shape: [1,1]",
                        at(to), "}}");
  }

  // The client's own ring is one of the two.
  TestDaemon daemon{{.devices = "cpu,mock:0", .flags = {"--max_lease_rings=2"}}};
  const Region region = Must(daemon.client.CreateRegion({.bytes = 4096}));
};

TEST_F(Rings, CallsRunInOrderWhateverTheirDevices) {
  RawRing ring(daemon, {.cells = 3, .entries = 2, .message_bytes = 1024});
  ring.Fill(0, Double(0, 1, "mock:0"));
  ring.Fill(1, Double(1, 0, "cpu"));
  Store<float>(region, 0, {1});
  for (uint32_t call = 0; call < 20 + 3; ++call) {
    if (call >= 3) {
      EXPECT_OK(ring.Take());
    }
    if (call < 20) ring.Post(call % 2);
  }
  EXPECT_THAT(Contents<float>(region, 0, 2), ElementsAre(1 << 20, 1 << 19));
}

TEST_F(Rings, RingWhoseTicketIsNeverRedeemedIsFreed) {
  const std::string sizes = "cells: 1 entries: 1 message_bytes: 1024";
  ASSERT_OK(daemon.Rpc("CreateRing", sizes));
  EXPECT_THAT(daemon.Rpc("CreateRing", sizes),
              StatusIs(Code::kResourceExhausted, HasSubstr("--max_lease_rings")));
  EXPECT_TRUE(Eventually([&] { return daemon.Rpc("CreateRing", sizes).ok(); }));
  EXPECT_OK(daemon.GoodCall({.door = Door::kRing}));
}

TEST_F(Rings, IdleDaemonSleepsUntilTheBell) {
  RawRing ring(daemon, {.cells = 1, .entries = 1, .message_bytes = 1024});
  ring.Fill(0, Double(0, 1));
  for (int i = 0; i < 3; ++i) {
    ASSERT_TRUE(Eventually([&] { return ring.layout.header().daemon_asleep != 0; }));
    EXPECT_OK(ring.Call(0));
  }
}

TEST_F(Rings, BadCallFailsAlone) {
  RawRing ring(daemon, {.cells = 2, .entries = 2, .message_bytes = 1024});
  ring.Fill(0, Double(0, 1));
  const auto expect_refused = [&](uint32_t entry, const char* cause,
                                  Code code = Code::kInvalidArgument) {
    EXPECT_THAT(ring.Call(entry), StatusIs(code, HasSubstr(cause)));
    EXPECT_OK(ring.Call(0));
  };
  expect_refused(2, "entry 2, but the ring has 2");
  expect_refused(1, "no op");
  ring.layout.entry(1).request_bytes = 1025;
  expect_refused(1, "request_bytes is 1025");
  ring.layout.entry(1).request_bytes = 3;
  expect_refused(1, "not an ExecuteRequest");
  ring.Fill(1, "launch {plan: 12345}");
  expect_refused(1, "plan 12345", Code::kNotFound);
  ring.Fill(1, absl::StrCat("op {moe_sum {x {dtype: 1 shape: [1,1,512] region {region: ",
                            region.id(), "}}}}"));
  expect_refused(1, "a cell has room for 1024", Code::kResourceExhausted);
}

TEST_F(Rings, RequestWithTooManyFieldsIsRefused) {
  RawRing ring(daemon, {.cells = 1, .entries = 1, .message_bytes = 1 << 20});
  const std::string request = Nested(1, Nested(6, Nested(2, Nested(2, std::string(1 << 19, 1)))));
  ring.layout.entry(0).request_bytes = request.copy(ring.layout.entry(0).request(), request.size());
  EXPECT_THAT(ring.Call(0), StatusIs(Code::kInvalidArgument, HasSubstr("65536 fields")));
}

TEST_F(Rings, ScribblingHarmsNoOtherRing) {
  const RawRing ring(daemon, {.cells = 2, .entries = 1, .message_bytes = 1024});
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int round = 0; round < 2000; ++round) {
    ring.Fill(0, Double(0, 1));
    for (const uint32_t cell : {0, 1}) ring.layout.cell(cell).state = 1;
    ring.Ring();
    for (int i = 0; i < 4; ++i) {
      ring.layout.entry(0).request()[random() % 64] = static_cast<char>(random());
      ring.layout.base[random() % ring.layout.bytes()] = static_cast<char>(random());
    }
    ASSERT_OK(daemon.GoodCall({.door = Door::kRing}));
  }
}

TEST_F(Rings, SizesAndCountsAreLimited) {
  const auto create = [&](const char* sizes) { return daemon.Rpc("CreateRing", sizes); };
  const std::pair<const char*, const char*> refusals[] = {
      {"entries: 1 message_bytes: 1024", "cells is 0"},
      {"cells: 1 entries: 4294967295 message_bytes: 1024", "entries is 4294967295"},
      {"cells: 1 entries: 1 message_bytes: 64", "message_bytes is 64"},
      {"cells: 1 entries: 1 message_bytes: 1025", "multiple of 64"},
      {"cells: 4096 entries: 1 message_bytes: 1024", "4194304"}};
  for (const auto& [sizes, cause] : refusals) {
    EXPECT_THAT(create(sizes), StatusIs(Code::kInvalidArgument, HasSubstr(cause)));
  }
  const char* const good = "cells: 1 entries: 1 message_bytes: 1024";
  EXPECT_THAT(daemon.Rpc("CreateRing", good, {.lease = ""}),
              StatusIs(Code::kFailedPrecondition, HasSubstr("lease")));
  {
    const RawRing second(daemon, {.cells = 1, .entries = 1, .message_bytes = 1024});
    EXPECT_THAT(create(good), StatusIs(Code::kResourceExhausted, HasSubstr("--max_lease_rings")));
  }
  EXPECT_TRUE(Eventually([&] { return create(good).ok(); }));
}

TEST_F(Rings, LeaseTakesItsRingsWithIt) {
  RawRing ring(daemon, {.cells = 1, .entries = 1, .message_bytes = 1024});
  EXPECT_EQ(daemon.MappedRegions("expertd-ring"), 2);
  daemon.client.Close();
  EXPECT_TRUE(Eventually([&] { return daemon.MappedRegions("expertd-ring") == 0; }));
}

}  // namespace
}  // namespace expertd::test
