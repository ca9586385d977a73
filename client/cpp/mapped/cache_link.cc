#include "client/cpp/mapped/cache_link.h"

#include <poll.h>
#include <sys/socket.h>

#include <atomic>
#include <chrono>
#include <utility>

#include "client/cpp/base/macros.h"
#include "common/start_thread.h"
#include "kernels/abi/base/image.h"
#include "kernels/layer/module.h"

namespace expertd {
inline namespace api {

absl::StatusOr<std::shared_ptr<CacheLink>> CacheLink::Open(std::shared_ptr<MappedGpu> gpu,
                                                           Source source) {
  BumpAllocator counter(nullptr);
  layer::LayOutMailbox(source.shape, counter);
  if (source.shape.tokens < 1 || counter.bytes() > source.mailbox_bytes ||
      source.shape.slots * ImageBytes(source.view.routed.spec) > source.slots_bytes) {
    return absl::InternalError("the daemon's description of its expert cache makes no sense");
  }
  auto link = std::make_shared<CacheLink>(std::move(gpu), std::move(source));
  EXPERTD_CLIENT_TRY(link->gpu_->context().Run([&] { return link->Map(); }));
  EXPERTD_CLIENT_TRY(link->gpu_->RunAside([&](ExpertdStream* stream) {
    return CallModule(link->gpu_->module().fill, stream, link->turn_.data, uint8_t{0},
                      sizeof(ExpertdMailboxTurn));
  }));
  EXPERTD_CLIENT_ASSIGN(link->watcher_, StartThread("watching the expert cache",
                                                    [own = link.get()] { own->Watch(); }));
  return link;
}

CacheLink::CacheLink(std::shared_ptr<MappedGpu> gpu, Source source)
    : gpu_(std::move(gpu)), source_(std::move(source)) {}

// Neither descriptor is kept, since that would keep its memory too.
absl::Status CacheLink::Map() {
  const ExpertdModule& module = gpu_->module();
  ExpertdDevice* const device = gpu_->device();
  EXPERTD_CLIENT_ASSIGN(
      memory_, MapHost(std::exchange(source_.mailbox.memory, {})->get(), source_.mailbox_bytes));
  BumpAllocator parts(memory_->data());
  mailbox_ = layer::LayOutMailbox(source_.shape, parts);
  EXPERTD_CLIENT_TRY(CallModule(module.pin, device, memory_->data(), source_.mailbox_bytes));
  pinned_ = true;
  void* slots = nullptr;
  EXPERTD_CLIENT_TRY(CallModule(gpu_->sharing().map_memory, device,
                                std::exchange(source_.slots, {})->get(), source_.slots_bytes,
                                &slots));
  slots_ = slots;
  EXPERTD_CLIENT_TRY(
      CallModule(module.place_experts, device, &source_.view.routed.spec, slots_, &experts_));
  return CallModule(module.allocate, device, sizeof(ExpertdMailboxTurn), /*exported=*/0, &turn_);
}

bool CacheLink::closed() const { return std::atomic_ref(mailbox_.head->closed) != EXPERTD_OPEN; }

void CacheLink::Close() {
  uint64_t open = EXPERTD_OPEN;
  std::atomic_ref(mailbox_.head->closed).compare_exchange_strong(open, EXPERTD_DAEMON_GONE);
  shutdown(source_.mailbox.socket->get(), SHUT_RDWR);
}

// When the daemon has gone, this releases the GPU's waits. It then gives the slots' memory back at
// once, for the next daemon's cache: a call on a closed mailbox reads no slot.
void CacheLink::Watch() {
  for (pollfd end = {source_.mailbox.socket->get(), POLLRDHUP}; poll(&end, 1, -1) <= 0;) {
  }
  Close();
  // A call that has asked may have been granted slots. If it never ends, the destructor unmaps
  // them.
  ExpertdMailboxHead& head = *mailbox_.head;
  while (!ending_) {
    const uint64_t asked = std::atomic_ref(head.asked);
    const int32_t rounds = std::atomic_ref(head.request.rounds);
    if (std::atomic_ref(head.passed) >= asked + rounds) return UnmapSlots();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void CacheLink::UnmapSlots() {
  const auto unmap = [this] {
    gpu_->sharing().unmap_memory(gpu_->device(), std::exchange(slots_, nullptr),
                                 source_.slots_bytes);
    return absl::OkStatus();
  };
  if (slots_ != nullptr) gpu_->context().Run(unmap).IgnoreError();
}

CacheLink::~CacheLink() {
  if (watcher_.joinable()) {
    gpu_->context().Synchronize().IgnoreError();
    ending_ = true;
    Close();
    watcher_.join();
  }
  UnmapSlots();
  const auto release = [this] {
    const ExpertdModule& module = gpu_->module();
    if (turn_.data != nullptr) module.release(gpu_->device(), &turn_);
    if (experts_ != nullptr) module.destroy_experts(experts_);
    if (pinned_) module.unpin(gpu_->device(), memory_->data());
    return absl::OkStatus();
  };
  gpu_->context().Run(release).IgnoreError();
}

}  // namespace api
}  // namespace expertd
