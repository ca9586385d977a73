// Maps a daemon's device memory into the primary context, the one that CUDA's runtime uses.

#ifndef EXPERTD_CLIENT_CPP_CUDA_CUDA_MAPPING_H_
#define EXPERTD_CLIENT_CPP_CUDA_CUDA_MAPPING_H_

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "client/cpp/transport/mapping.h"
#include "expertd/info.h"

namespace expertd {
inline namespace api {

// It does not take over `fd`.
absl::StatusOr<std::unique_ptr<Mapping>> MapCuda(int fd, uint64_t bytes, const DeviceInfo& device);

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_CUDA_CUDA_MAPPING_H_
