// The calls that the daemon makes to itself, before it serves.

#include <future>

#include "absl/strings/str_cat.h"
#include "service/handlers/readiness.h"
#include "service/handlers/submission.h"

namespace expertd::service {
namespace {

class Prober final : public Caller {
 public:
  template <typename Request, typename Response>
  absl::Status Run(Daemon& daemon, const Request& request, Response& response) && {
    EXPERTD_ASSIGN_OR_RETURN(const std::shared_ptr<Lease> lease, daemon.leases.Find(""));
    const auto submission = std::make_shared<Submission>(daemon, *lease);
    submission->CountAs("Probe");
    EXPERTD_RETURN_IF_ERROR(submission->Add(request, response));
    std::future<absl::Status> replied = replied_.get_future();
    submission->Start(*this);
    return replied.get();
  }

 private:
  // The prober may be gone before set_value returns.
  void Reply(const absl::Status& status) override {
    std::promise<absl::Status>(std::move(replied_)).set_value(status);
  }

  std::promise<absl::Status> replied_;
};

absl::Status Probe(Daemon& daemon, const Device& device) {
  constexpr float kLogits[] = {0, 1, 5, 2};
  v1::TopkSoftmaxRequest request;
  request.mutable_options()->set_device(device.name());
  request.set_k(1);
  v1::Tensor& logits = *request.mutable_logits();
  logits.set_dtype(v1::DTYPE_F32);
  logits.add_shape(1);
  logits.add_shape(std::size(kLogits));
  logits.set_data(kLogits, sizeof kLogits);
  v1::RouteResponse response;
  EXPERTD_RETURN_IF_ERROR(Prober().Run(daemon, request, response));
  if (response.topk_ids().data() == std::string("\2\0\0\0", 4)) return absl::OkStatus();
  return absl::InternalError("it picked the wrong expert");
}

}  // namespace

absl::Status ProbeDevices(Daemon& daemon) {
  for (const std::unique_ptr<Device>& device : daemon.devices) {
    const absl::Status status = Probe(daemon, *device);
    if (status.ok()) continue;
    return {status.code(), absl::StrCat(device->name(), " failed its probe: ", status.message())};
  }
  return absl::OkStatus();
}

}  // namespace expertd::service
