// A channel for each CUDA stream that calls, and for each stream of each captured graph.

#ifndef EXPERTD_CLIENT_CPP_CUDA_STREAM_CHANNELS_H_
#define EXPERTD_CLIENT_CPP_CUDA_STREAM_CHANNELS_H_

#include <memory>

#include "absl/status/status.h"
#include "client/cpp/fork.h"

namespace expertd {
inline namespace api {

class Connection;
class Region;
struct OrderedCall;

// Thread-safe.
class StreamChannels {
 public:
  explicit StreamChannels(Connection& connection);
  ~StreamChannels();

  absl::Status Enqueue(const OrderedCall& call);
  // See Client::Check.
  absl::Status Check();
  // Before each op: what Check would give, if a stream has poisoned a call's outputs. Cheap
  // otherwise.
  absl::Status CheckEarlierCalls();
  // A region may hold outputs from when it is mapped until just before it is unmapped.
  void AddRegion(const Region& region);
  void RemoveRegion(const Region& region);
  // Before a release: waits for the calls that may still name the object. Not for graphs' calls.
  void Drain();
  // Waits for the GPU, then ends every channel. The memory of a graph's channel outlasts this.
  void Close();

 private:
  class State;

  const ProcessMark owner_;
  std::unique_ptr<State> state_;
};

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_CUDA_STREAM_CHANNELS_H_
