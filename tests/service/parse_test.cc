// The daemon takes large tensors out of a request itself. Protobuf's own parser is the reference.

#include <random>

#include "common/bulk.h"
#include "expertd/v1/sort.pb.h"
#include "service/transport/grpc/methods.h"
#include "tests/service/harness.h"

namespace expertd::test {
namespace {

std::string Pattern(size_t bytes) {
  std::string pattern = "not a multiple of any piece's size " + std::to_string(bytes);
  while (pattern.size() < bytes) pattern += pattern;
  return pattern.substr(0, bytes);
}

grpc::ByteBuffer InPieces(const std::string& bytes, std::mt19937& random) {
  std::vector<grpc::Slice> pieces;
  for (size_t at = 0; at < bytes.size(); at += pieces.back().size()) {
    const size_t size = 1 + random() % (random() % 2 ? 8 : 300'000);
    pieces.emplace_back(bytes.data() + at, std::min(size, bytes.size() - at));
  }
  return {pieces.data(), pieces.size()};
}

TEST(ParseRequest, AgreesWithProtobufOnAnyOrderOfFieldsAndOnBrokenOnes) {
  const std::string of_tensors[] = {"\x08\x01",
                                    Nested(2, "\x03\x04"),
                                    Nested(4, "\x08\x07"),
                                    Nested(5, "small"),
                                    Nested(5, Pattern(v1::kBulkBytes)),
                                    Nested(5, Pattern((2 << 20) + 1)),
                                    Nested(9, Pattern(v1::kBulkBytes))};
  const std::string of_requests[] = {Nested(1, "\x10\x01"), "\x2d\x01\x02\x03\x3f",
                                     Nested(9, Pattern(v1::kBulkBytes))};
  const std::string broken[] = {"\xff", std::string(1, 0), "\x0f", "\x2a\x80\x80\x80\x04", "\x0c"};
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  const auto one_of = [&](const auto& choices) {
    return random() % 40 == 0 ? broken[random() % std::size(broken)]
                              : choices[random() % std::size(choices)];
  };
  int accepted = 0, refused = 0;
  for (int round = 0; round < 100; ++round) {
    std::string bytes = one_of(of_requests);
    for (int field = 0; field < 3; ++field) {
      std::string tensor;
      for (int inner = random() % 4; inner >= 0; --inner) tensor += one_of(of_tensors);
      bytes += Nested(2 + random() % 2, tensor) + (random() % 2 ? one_of(of_requests) : "");
    }
    if (random() % 8 == 0) bytes.resize(1 + random() % bytes.size());
    v1::MoeSumRequest wanted, found;
    grpc::ByteBuffer buffer = InPieces(bytes, random);
    const absl::Status status = service::ParseRequest(buffer, found, round % 3);
    if (wanted.ParseFromString(bytes)) {
      ++accepted;
      EXPECT_TRUE(status.ok() && found.SerializeAsString() == wanted.SerializeAsString()) << round;
    } else {
      ++refused;
      EXPECT_EQ(status, absl::InternalError("the request is not a MoeSumRequest")) << round;
    }
    service::RecycleRequest(found, round % 3);
  }
  EXPECT_GT(std::min(accepted, refused), 20);
}

}  // namespace
}  // namespace expertd::test
