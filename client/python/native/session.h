// A client, and the mapped regions in which it recognises tensors by their address.

#ifndef EXPERTD_CLIENT_PYTHON_NATIVE_SESSION_H_
#define EXPERTD_CLIENT_PYTHON_NATIVE_SESSION_H_

#include <map>
#include <memory>

#include "client/cpp/base/fork.h"
#include "expertd/client.h"

namespace expertd::python {

class Block;

// The GIL guards all but the Client, which is thread-safe.
class Session {
 public:
  explicit Session(Client client) : client_(std::move(client)), local_(client_.local()) {}

  const Client& client() const { return client_; }
  bool local() const { return local_; }

  // The region that holds `address`, or null.
  const Region* Find(const void* address) const;
  // Whether a staging region starts at `address`.
  bool IsScratch(const void* address) const;

  // Whether a stream may be waiting for the daemon, and so for as long as a call's timeout.
  bool has_enqueued() const { return has_enqueued_; }
  void NoteEnqueued() const { has_enqueued_ = true; }

  // Raises if the session is closed, or belongs to the parent of this process.
  void CheckOpen() const;
  void Close();

 private:
  friend class Block;

  Client client_;
  const bool local_;
  const ProcessMark owner_;
  bool closed_ = false;
  mutable bool has_enqueued_ = false;
  std::map<const char*, Block*> blocks_;  // By first address.
};

// A mapped region, owned by the Python arrays that view it.
class Block {
 public:
  enum class Contents { kScratch, kOutliveSession };

  Block(std::shared_ptr<Session> session, Region region, Contents contents);
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block();

  const Region& region() const { return region_; }
  // If it fails, the release waits for the whole device.
  void NoteLastUse(void* stream) { region_.NoteLastUse(stream).IgnoreError(); }

 private:
  friend class Session;

  const std::shared_ptr<Session> session_;
  Region region_;
  const Contents contents_;
};

// A dense uint8 tensor in a region that is not mapped, so that any client can own one.
class Remote {
 public:
  Remote(std::shared_ptr<Session> session, Region region, Dims shape);
  Remote(const Remote&) = delete;
  Remote& operator=(const Remote&) = delete;
  ~Remote();

  const Region& region() const { return region_; }

  // Raises unless `user` made it, as its handle means nothing in another lease.
  Tensor View(const char* name, const Session& user) const;

 private:
  const std::shared_ptr<Session> session_;
  Region region_;
  const Dims shape_;
};

}  // namespace expertd::python

#endif  // EXPERTD_CLIENT_PYTHON_NATIVE_SESSION_H_
