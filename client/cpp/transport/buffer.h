// Uninitialised memory for a call's own copies of tensors. Large buffers are reused, since faulting
// new pages in takes longer than filling them: the process keeps up to 128 MiB of them, each for
// two idle seconds.

#ifndef EXPERTD_CLIENT_CPP_TRANSPORT_BUFFER_H_
#define EXPERTD_CLIENT_CPP_TRANSPORT_BUFFER_H_

#include <cstddef>
#include <memory>

namespace expertd {
inline namespace api {

struct BufferKeeper {
  void operator()(char* bytes) const;
  size_t capacity;  // 0 for a buffer from the heap, which is not kept.
};
using Buffer = std::unique_ptr<char, BufferKeeper>;

Buffer NewBuffer(size_t bytes);

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_TRANSPORT_BUFFER_H_
