#include "client/python/native/session.h"

#include "absl/strings/str_cat.h"
#include "client/python/native/signals.h"
#include "client/python/native/support.h"

namespace expertd::python {

const Region* Session::Find(const void* address) const {
  const char* const at = static_cast<const char*>(address);
  const auto after = blocks_.upper_bound(at);
  if (after == blocks_.begin()) return nullptr;
  const auto& [first, block] = *std::prev(after);
  return static_cast<uint64_t>(at - first) < block->region().bytes() ? &block->region() : nullptr;
}

bool Session::IsScratch(const void* address) const {
  const auto found = blocks_.find(static_cast<const char*>(address));
  return found != blocks_.end() && found->second->contents_ == Block::Contents::kScratch;
}

void Session::CheckOpen() const {
  // Neither call leaves the process: each fails at once, in the C++ client's words.
  if (owner_.forked()) Check(client_.CheckHealth());
  if (closed_) Check(Client().CheckHealth());
}

void Session::Close() {
  if (closed_ || owner_.forked()) return;
  closed_ = true;
  absl::Status status;
  for (const auto& [address, block] : blocks_) {
    if (block->contents_ == Block::Contents::kOutliveSession) {
      status.Update(block->region_.Unshare());
    }
  }
  WithoutGil([this] { client_.Close(); });
  Check(status);
}

Block::Block(std::shared_ptr<Session> session, Region region, Contents contents)
    : session_(std::move(session)), region_(std::move(region)), contents_(contents) {
  session_->blocks_[static_cast<const char*>(region_.data())] = this;
}

Block::~Block() {
  session_->blocks_.erase(static_cast<const char*>(region_.data()));
  InterruptiblyInDestructor([this] { region_.Release().IgnoreError(); });
}

Remote::Remote(std::shared_ptr<Session> session, Region region, Dims shape)
    : session_(std::move(session)), region_(std::move(region)), shape_(std::move(shape)) {}

Remote::~Remote() {
  InterruptiblyInDestructor([this] { region_.Release().IgnoreError(); });
}

Tensor Remote::View(const char* name, const Session& user) const {
  if (&user != session_.get()) {
    Check(absl::NotFoundError(absl::StrCat(name, " belongs to another client")));
  }
  return region_.View(DType::kU8, shape_);
}

}  // namespace expertd::python
