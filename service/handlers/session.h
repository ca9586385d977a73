// What a ring and an Execute stream share: ExecuteRequests in, one at a time, and their answers
// out.

#ifndef EXPERTD_SERVICE_HANDLERS_SESSION_H_
#define EXPERTD_SERVICE_HANDLERS_SESSION_H_

#include <memory>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "expertd/v1/execute.pb.h"
#include "service/handlers/submission.h"

namespace expertd::service {

// A frontend sends the same requests again and again, with new contents in their regions. So a
// session remembers checked requests by their bytes, and runs a repeat without parsing it.
class Session : public Caller {
 protected:
  Session(Daemon& daemon, std::shared_ptr<Lease> lease);
  ~Session();

  // `request` is in memory that the client cannot write. One Answer follows, from any thread.
  void Execute(absl::string_view request);
  // Once it has read `response`, it may let the next request in, or destroy the session.
  virtual void Answer(const v1::ExecuteResponse& response) = 0;
  // Comes before each Answer. A door whose answers can linger holds the charge until it has gone.
  virtual void KeepUntilSent(Charge /*reply*/) {}

  Daemon& daemon() const { return daemon_; }
  Lease& lease() const { return *lease_; }

 private:
  struct Exchange;
  using Remembered = absl::flat_hash_map<std::string, std::shared_ptr<Exchange>>;

  absl::Status Admit(absl::string_view request);
  absl::Status Check(absl::string_view request, Exchange& exchange) const;
  void Remember(absl::string_view request);
  void Forget(Remembered::iterator entry);
  void Reply(const absl::Status& status) final;

  Daemon& daemon_;
  const std::shared_ptr<Lease> lease_;
  Remembered remembered_;
  size_t remembered_ops_ = 0;
  std::shared_ptr<Exchange> current_;
  Charge in_flight_;
  Charge request_charge_;
  Charge reply_charge_;
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_HANDLERS_SESSION_H_
