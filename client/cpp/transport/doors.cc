#include "client/cpp/transport/doors.h"

#include <algorithm>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "client/cpp/base/macros.h"
#include "client/cpp/transport/in_place.h"
#include "client/cpp/transport/ring.h"

namespace expertd {
inline namespace api {
namespace {

constexpr std::string_view kDoorNames[] = {"auto", "unary", "stream", "ring"};

// More than a reply holds beside its outputs' elements.
constexpr int64_t kReplyOverhead = 2048;

Writes WritesOf(const v1::ExecuteRequest& request) {
  return WritesInPlace(request) ? Writes::kInPlace : Writes::kReplyOnly;
}

absl::Status SendUnary(Connection& connection, const v1::ExecuteRequest& request,
                       v1::ExecuteResponse& response, const BulkTensors* bulk,
                       absl::Duration timeout) {
  if (!request.has_op()) return absl::InvalidArgumentError("a plan has no unary door");
  const Connection::Message& op = RequestOf(request.op());
  const std::string method = PathOf(absl::StripSuffix(op.GetDescriptor()->name(), "Request"));
  Connection::Message& answer = ResponseTo(request.op(), response);
  const Writes writes = WritesOf(request);
  if (bulk != nullptr) return CallInBulk(connection, method, op, *bulk, answer, timeout, writes);
  return connection.Call(method, op, &answer, timeout, writes);
}

// A ring for the call, or null if it must take another door. Opening a ring comes out of `timeout`.
absl::StatusOr<Ring*> TakeRing(RingPool& rings, Door door, int64_t bytes, absl::Duration& timeout) {
  const bool required = door == Door::kRing;
  if (bytes > Ring::kMessageBytes && required) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the call needs a message of ", bytes, " bytes, but a ring's have ",
                     Ring::kMessageBytes, "; put its tensors in regions"));
  }
  if (bytes > Ring::kMessageBytes || (door != Door::kAuto && !required)) return nullptr;
  if (Ring* const spare = rings.TakeSpare()) return spare;
  const absl::Time began = absl::Now();
  absl::StatusOr<Ring*> ring = rings.TakeNew(timeout);
  timeout -= absl::Now() - began;
  if (ring.ok() || required || timeout <= absl::ZeroDuration()) return ring;
  return nullptr;
}

// `bytes` bounds both messages. `door` comes in as the one asked for, and goes out as the one
// taken.
absl::Status SendOnce(Connection& connection, const v1::ExecuteRequest& request,
                      v1::ExecuteResponse& response, int64_t bytes, const BulkTensors* bulk,
                      absl::Duration timeout, Door& door) {
  if (timeout <= absl::ZeroDuration()) {
    return absl::DeadlineExceededError("the call's timeout leaves it no time");
  }
  const absl::StatusOr<Ring*> ring = TakeRing(connection.rings(), door, bytes, timeout);
  if (!ring.ok()) return ring.status();
  if (*ring != nullptr) {
    door = Door::kRing;
  } else if (door == Door::kAuto) {
    // Calls without a lease are left for a load balancer to spread.
    door = connection.options().lease ? Door::kStream : Door::kUnary;
  }
  if (door == Door::kUnary) return SendUnary(connection, request, response, bulk, timeout);
  EXPERTD_CLIENT_TRY(
      door == Door::kStream
          ? connection.Execute(request, &response, timeout, WritesOf(request))
          : connection.rings().GiveBack(*ring, (*ring)->Call(request, &response, timeout)));
  return {static_cast<absl::StatusCode>(response.code()), response.message()};
}

}  // namespace

std::string_view DoorName(Door door) { return kDoorNames[static_cast<int>(door)]; }

std::optional<Door> DoorNamed(std::string_view name) {
  const auto* const found = std::ranges::find(kDoorNames, name);
  if (found == std::end(kDoorNames)) return std::nullopt;
  return static_cast<Door>(found - kDoorNames);
}

absl::StatusOr<Door> Send(Connection* connection, const v1::ExecuteRequest& request,
                          v1::ExecuteResponse& response, const Sending& sending) {
  if (connection == nullptr) return ClosedError();
  const int64_t bytes =
      std::max<int64_t>(request.ByteSizeLong(), sending.inline_output_bytes + kReplyOverhead);
  Door door = Door::kAuto;
  const auto once = [&](absl::Duration left) {
    door = sending.door == Door::kAuto ? connection->options().door : sending.door;
    response.Clear();
    return SendOnce(*connection, request, response, bytes, sending.bulk, left, door);
  };
  // An op can run twice with no harm, but a plan may overwrite what it has read.
  const Repeat repeat = request.has_op() ? Repeat::kAlways : Repeat::kIfNotRun;
  EXPERTD_CLIENT_TRY(connection->Reconnecting(sending.timeout, once, repeat));
  return door;
}

const Connection::Message& RequestOf(const v1::OpRequest& op) {
  return v1::OpRequest::GetReflection()->GetMessage(
      op, v1::OpRequest::GetDescriptor()->FindFieldByNumber(op.op_case()));
}

Connection::Message& ResponseTo(const v1::OpRequest& op, v1::ExecuteResponse& response) {
  return *v1::OpResponse::GetReflection()->MutableMessage(
      response.mutable_op(), v1::OpResponse::GetDescriptor()->FindFieldByNumber(op.op_case()));
}

}  // namespace api
}  // namespace expertd
