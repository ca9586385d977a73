// Runs problems through a daemon, as a client would.

#ifndef EXPERTD_CONFORMANCE_REMOTE_H_
#define EXPERTD_CONFORMANCE_REMOTE_H_

#include <functional>
#include <set>
#include <string>
#include <utility>

#include "conformance/backend.h"
#include "expertd/client.h"

namespace expertd::conformance {

class Remote : public Backend {
 public:
  // To what the kernel of this name quantises activations.
  using Quantises = std::function<ExpertdQuantising(const std::string& kernel)>;

  // For a problem with a layer, the daemon must have its checkpoint.
  Remote(Client client, std::string device, Transport transport, Quantises quantises)
      : client_(std::move(client)),
        device_(std::move(device)),
        transport_(transport),
        quantises_(std::move(quantises)) {}

  absl::Status Run(const Comparator& comparator) override;

  const Client& client() const { return client_; }
  // Between kInline and the one kind of region that it is used with.
  void set_transport(Transport transport) { transport_ = transport; }

  // The kernels that have run since the last call of this.
  std::set<std::string> TakeKernels() { return std::exchange(kernels_, {}); }

 private:
  absl::Status Reserve(uint64_t bytes);
  absl::StatusOr<Outcome> Execute(const Problem& problem, const Experts& experts);

  const Client client_;
  const std::string device_;
  Transport transport_;
  const Quantises quantises_;
  Region region_;
  std::set<std::string> kernels_;
};

}  // namespace expertd::conformance

#endif  // EXPERTD_CONFORMANCE_REMOTE_H_
