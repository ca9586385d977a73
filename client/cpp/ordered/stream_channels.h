// A client's stream-ordered calls, and their failures. Those that are served have a channel for
// each CUDA stream that calls, and for each stream of each captured graph.

#ifndef EXPERTD_CLIENT_CPP_ORDERED_STREAM_CHANNELS_H_
#define EXPERTD_CLIENT_CPP_ORDERED_STREAM_CHANNELS_H_

#include <memory>

#include "absl/status/status.h"
#include "client/cpp/base/fork.h"
#include "client/cpp/transport/stream_channels.h"

namespace expertd {
inline namespace api {

class Connection;

class CudaStreamChannels final : public StreamChannels {
 public:
  static std::unique_ptr<StreamChannels> Make(Connection& connection);

  explicit CudaStreamChannels(Connection& connection);
  ~CudaStreamChannels() override;

  absl::Status Enqueue(const OrderedCall& call) override;
  absl::StatusOr<bool> LaunchMapped(const LayerRef& layer, MappedOp& op,
                                    const CallOptions& options) override;
  absl::Status LaunchIndexer(IndexerCall call, const CallOptions& options) override;
  absl::StatusOr<bool> MapLayer(const LayerRef& layer, int ordinal, Timeout timeout) override;
  absl::Status Check() override;
  absl::Status CheckEarlierCalls() override;
  void AddRegion(const Region& region, std::shared_ptr<const void> mapping) override;
  void RemoveRegion(const Region& region) override;
  void Drain() override;
  void Close() override;

 private:
  class State;

  const ProcessMark owner_;
  std::unique_ptr<State> state_;
};

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_ORDERED_STREAM_CHANNELS_H_
