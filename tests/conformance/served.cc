// Runs problems through private daemons.

#include <map>
#include <optional>
#include <utility>

#include "conformance/backend.h"
#include "conformance/remote.h"
#include "expertd/daemon.h"
#include "service/base/status.h"
#include "service/device/device.h"
#include "tests/support/checkpoint.h"
#include "tests/support/files.h"

namespace expertd::conformance {
namespace {

class Served : public Backend {
 public:
  Served(std::string device, Transport transport, Door door, const ExpertdModule& module)
      : device_(std::move(device)), transport_(transport), door_(door) {
    for (auto* next = module.kernels(EXPERTD_OP_FUSED_MOE); *next != nullptr; ++next) {
      quantising_[(*next)->name] = static_cast<ExpertdQuantising>((*next)->quantises_activations);
    }
  }

  absl::Status Run(const Comparator& comparator) override {
    const Problem& problem = comparator.problem();
    EXPERTD_RETURN_IF_ERROR(Serve(problem.layer ? problem.layer->checkpoint : std::nullopt));
    return remote_->Run(comparator);
  }

 private:
  // Starts another daemon if this one has another model.
  absl::Status Serve(const std::optional<test::RandomCheckpoint>& checkpoint) {
    const auto config = checkpoint ? checkpoint->config : decltype(checkpoint->config)();
    if (config_ == config) return absl::OkStatus();
    config_.reset();
    remote_.reset();
    EXPERTD_RETURN_IF_ERROR(daemon_.Stop());
    const std::filesystem::path model = folder_.path() / "model";
    if (checkpoint) test::WriteCheckpoint(model, *checkpoint);
    EXPERTD_ASSIGN_OR_RETURN(
        daemon_, Daemon::Launch({.devices = device_, .model = checkpoint ? model.string() : ""}));
    EXPERTD_ASSIGN_OR_RETURN(Client client,
                             Client::Connect({.address = daemon_.address(), .door = door_}));
    remote_.emplace(std::move(client), device_, transport_,
                    [this](const std::string& kernel) { return quantising_[kernel]; });
    config_ = config;
    return absl::OkStatus();
  }

  const std::string device_;
  const Transport transport_;
  const Door door_;
  std::map<std::string, ExpertdQuantising> quantising_;  // By the name of a kernel.
  const test::TempDir folder_;
  std::optional<std::map<std::string, std::string>> config_;  // Of the running daemon's model.
  Daemon daemon_;
  std::optional<Remote> remote_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> OpenServed(const std::string& device, Transport transport,
                                                    Door door) {
  // So that a daemon which fails to start is never taken for an absent device.
  EXPERTD_ASSIGN_OR_RETURN(const std::unique_ptr<service::Device> opened,
                           service::Device::Open(test::ModuleDir(), device));
  return std::make_unique<Served>(device, transport, door, opened->module());
}

}  // namespace expertd::conformance
