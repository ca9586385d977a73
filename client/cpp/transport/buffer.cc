#include "client/cpp/transport/buffer.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <chrono>
#include <list>
#include <mutex>
#include <system_error>
#include <thread>

#include "common/bulk.h"

namespace expertd {
inline namespace api {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kLeastKeptBytes = 128 << 10;
constexpr size_t kMostKeptBytes = 128 << 20;
constexpr std::chrono::seconds kKeptFor{2};

// Kept buffers are mappings of their own, since malloc would hold on to their pages.
struct Unmap {
  void operator()(char* bytes) const { munmap(bytes, capacity); }
  size_t capacity;
};

struct SpareBuffer {
  std::unique_ptr<char, Unmap> bytes;
  Clock::time_point expires;

  size_t capacity() const { return bytes.get_deleter().capacity; }
};

// Only its own thread waits for its lock, which a fork may have left held.
struct Shelf {
  void MoveOldestTo(std::list<SpareBuffer>& unwanted) {
    bytes -= kept.back().capacity();
    unwanted.splice(unwanted.end(), kept, std::prev(kept.end()));
  }

  std::mutex mutex;
  std::list<SpareBuffer> kept;  // The newest first.
  size_t bytes = 0;
  bool has_thread = false;
};

// Never destroyed, as gRPC may hand a buffer back while the process exits.
Shelf& TheShelf() {
  static auto* const shelf = new Shelf;
  return *shelf;
}

// Runs for as long as the shelf has any buffer.
void FreeExpiredBuffers() {
  Shelf& shelf = TheShelf();
  for (bool more = true; more;) {
    std::this_thread::sleep_for(std::chrono::milliseconds(500));
    std::list<SpareBuffer> unwanted;  // Freed once the lock is gone.
    const std::lock_guard lock(shelf.mutex);
    while (!shelf.kept.empty() && shelf.kept.back().expires < Clock::now())
      shelf.MoveOldestTo(unwanted);
    more = shelf.has_thread = !shelf.kept.empty();
  }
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
  void* const pages =
      mmap(nullptr, capacity, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) return {new char[bytes], {0}};
  v1::AskForHugePages(pages, capacity);
  return {static_cast<char*>(pages), {capacity}};
}

void BufferKeeper::operator()(char* bytes) const {
  if (capacity == 0) return delete[] bytes;
  SpareBuffer spare = {{bytes, Unmap{capacity}}, Clock::now() + kKeptFor};
  Shelf& shelf = TheShelf();
  std::list<SpareBuffer> unwanted;  // Freed once the lock is gone.
  const std::unique_lock lock(shelf.mutex, std::try_to_lock);
  if (!lock) return;
  try {
    if (!shelf.has_thread) std::thread(FreeExpiredBuffers).detach();
  } catch (const std::system_error&) {
    return;  // Nothing would free it later.
  }
  shelf.has_thread = true;
  shelf.kept.push_front(std::move(spare));
  for (shelf.bytes += capacity; shelf.bytes > kMostKeptBytes;) shelf.MoveOldestTo(unwanted);
}

}  // namespace api
}  // namespace expertd
