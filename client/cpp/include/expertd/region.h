// Memory that the daemon owns and that calls name without copying it.

#ifndef EXPERTD_REGION_H_
#define EXPERTD_REGION_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "expertd/info.h"
#include "expertd/tensor.h"

namespace expertd {
inline namespace api {

class Connection;
class Mapping;

struct RegionOptions {
  uint64_t bytes = 0;
  // One of the daemon's GPUs, or "cpu" or nothing for host memory.
  std::string device;
  // Maps the region into this process, which takes a Unix socket address.
  bool map = true;
};

// Made by Client::CreateRegion, holding zeros. It may outlive its client: data() then
// stays addressable, and keeps its contents.
// The const methods are thread-safe.
class Region {
 public:
  Region();
  Region(Region&& other) noexcept;
  Region& operator=(Region&& other) noexcept;
  ~Region();

  uint64_t id() const { return id_; }
  uint64_t bytes() const { return bytes_; }
  // Null if not mapped. For a CUDA region, a device pointer in the primary context of
  // device cuda_ordinal().
  void* data() const;
  // In this process's numbering; none unless this is a mapped CUDA region.
  std::optional<int> cuda_ordinal() const;

  // The place, or the tensor, that starts `offset` bytes in.
  RegionOffset At(uint64_t offset) const { return {id_, offset}; }
  Tensor View(DType dtype, Dims shape, uint64_t offset = 0, Dims strides = {}) const {
    return {dtype, std::move(shape), std::move(strides), At(offset)};
  }

  // Copy by RPC, mapped or not, in as many messages as it takes.
  absl::Status Write(uint64_t offset, const void* from, uint64_t bytes) const;
  absl::Status Read(uint64_t offset, void* to, uint64_t bytes) const;

  // Waits for a cudaStream_t of a mapped CUDA region's device, or for all its streams.
  // The daemon cannot see this process's streams, so wait before a call.
  absl::Status Synchronize(std::optional<void*> stream = std::nullopt) const;
  // Says that a cudaStream_t's work so far is the last on a mapped CUDA region. Its release then
  // waits for that work and not for the whole device, which would spoil any graph being captured.
  absl::Status NoteLastUse(void* stream);

  // Puts a private copy of host memory at data(). Calls no longer see it, and once the
  // client is closed it does not count against the daemon's memory.
  absl::Status Unshare();
  // What the destructor does, with the daemon's answer. Leaves the handle empty.
  absl::Status Release();

 private:
  friend class Client;

  std::shared_ptr<Connection> connection_;
  uint64_t id_ = 0;
  uint64_t bytes_ = 0;
  std::shared_ptr<Mapping> mapping_;
};

// The number that CUDA gives one of the daemon's GPUs in this process.
absl::StatusOr<int> LocalCudaOrdinal(const DeviceInfo& device);

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_REGION_H_
