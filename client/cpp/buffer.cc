#include "client/cpp/buffer.h"

#include <algorithm>
#include <bit>
#include <list>
#include <mutex>

#include "proto/bulk.h"

namespace expertd {
inline namespace api {
namespace {

constexpr size_t kLeastKeptBytes = 128 << 10;
constexpr size_t kMostKeptBytes = 128 << 20;

struct SpareBuffer {
  std::unique_ptr<char[]> bytes;
  size_t capacity;
};

// Nobody waits for its lock, which a fork may have left held.
struct Shelf {
  std::mutex mutex;
  std::list<SpareBuffer> kept;  // The newest first.
  size_t bytes = 0;
};

// Never destroyed, as gRPC may hand a buffer back while the process exits.
Shelf& TheShelf() {
  static auto* const shelf = new Shelf;
  return *shelf;
}

}  // namespace

Buffer NewBuffer(size_t bytes) {
  if (bytes < kLeastKeptBytes || bytes > kMostKeptBytes) return {new char[bytes], {0}};
  const size_t capacity = std::bit_ceil(bytes);
  Shelf& shelf = TheShelf();
  if (const std::unique_lock lock(shelf.mutex, std::try_to_lock); lock) {
    const auto spare = std::ranges::find(shelf.kept, capacity, &SpareBuffer::capacity);
    if (spare != shelf.kept.end()) {
      Buffer taken(spare->bytes.release(), {capacity});
      shelf.kept.erase(spare);
      shelf.bytes -= capacity;
      return taken;
    }
  }
  Buffer made(new char[capacity], {capacity});
  v1::AskForHugePages(made.get(), capacity);
  return made;
}

void BufferKeeper::operator()(char* bytes) const {
  SpareBuffer spare = {std::unique_ptr<char[]>(bytes), capacity};
  if (capacity == 0) return;
  Shelf& shelf = TheShelf();
  std::list<SpareBuffer> unwanted;  // Freed once the lock is gone.
  const std::unique_lock lock(shelf.mutex, std::try_to_lock);
  if (!lock) return;
  shelf.kept.push_front(std::move(spare));
  for (shelf.bytes += capacity; shelf.bytes > kMostKeptBytes;) {
    shelf.bytes -= shelf.kept.back().capacity;
    unwanted.splice(unwanted.end(), shelf.kept, std::prev(shelf.kept.end()));
  }
}

}  // namespace api
}  // namespace expertd
