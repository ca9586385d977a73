#include "service/base/spare_buffers.h"

#include <list>
#include <mutex>
#include <utility>

namespace expertd::service {
namespace {

using Clock = std::chrono::steady_clock;

// Enough for the largest request and its reply.
constexpr uint64_t kMostBytes = 576 << 20;

struct Kept {
  SpareBuffer buffer;
  Clock::time_point since;
};

struct Shelf {
  // The caller frees the buffer, after releasing the lock.
  void MoveOldestTo(std::list<Kept>& unwanted) {
    bytes -= kept.back().buffer.bytes->capacity();
    unwanted.splice(unwanted.end(), kept, std::prev(kept.end()));
  }

  std::mutex mutex;
  std::list<Kept> kept;  // The newest first.
  uint64_t bytes = 0;
};

// Never destroyed, as gRPC may hand a buffer back while the process exits.
Shelf& TheShelf() {
  static auto* const shelf = new Shelf;
  return *shelf;
}

}  // namespace

SpareBuffer TakeSpareBuffer(uint64_t bytes, uint64_t owner) {
  Shelf& shelf = TheShelf();
  const std::lock_guard lock(shelf.mutex);
  auto best = shelf.kept.end();
  for (auto each = shelf.kept.begin(); each != shelf.kept.end(); ++each) {
    const uint64_t capacity = each->buffer.bytes->capacity();
    if (capacity < bytes || capacity > 2 * bytes) continue;
    if (best == shelf.kept.end() || each->buffer.owner == owner) best = each;
    if (each->buffer.owner == owner) break;
  }
  if (best == shelf.kept.end()) return {};
  SpareBuffer taken = std::move(best->buffer);
  shelf.kept.erase(best);
  shelf.bytes -= taken.bytes->capacity();
  return taken;
}

void KeepSpareBuffer(SpareBuffer buffer) {
  Shelf& shelf = TheShelf();
  std::list<Kept> unwanted;
  const std::lock_guard lock(shelf.mutex);
  shelf.bytes += buffer.bytes->capacity();
  shelf.kept.push_front({std::move(buffer), Clock::now()});
  while (shelf.bytes > kMostBytes) shelf.MoveOldestTo(unwanted);
}

bool FreeSpareBuffers(std::chrono::seconds idle) {
  Shelf& shelf = TheShelf();
  std::list<Kept> unwanted;
  const std::lock_guard lock(shelf.mutex);
  const Clock::time_point latest = Clock::now() - idle;
  while (!shelf.kept.empty() && shelf.kept.back().since <= latest) shelf.MoveOldestTo(unwanted);
  return !unwanted.empty();
}

}  // namespace expertd::service
