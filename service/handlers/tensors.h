// The one validator of the tensors in a request.

#ifndef EXPERTD_SERVICE_HANDLERS_TENSORS_H_
#define EXPERTD_SERVICE_HANDLERS_TENSORS_H_

#include <cstdint>
#include <memory>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "common/op_fields.h"
#include "expertd/v1/indexer.pb.h"
#include "expertd/v1/tensor.pb.h"
#include "kernels/abi/base/indexer_cache.h"
#include "kernels/ops/checker.h"
#include "service/base/host_memory.h"
#include "service/engine/stage.h"
#include "service/memory/lease.h"
#include "service/memory/region.h"
#include "service/scheduler/job.h"

namespace expertd::service {

// A message's limit, less room for all but the tensors' data.
inline constexpr uint64_t kMaxReplyData = ops::kMaxMessageBytes - 4096;

using op_table::Written;

// Turns messages into views, in two steps. Input and Output give each view its dtype, shape and
// strides, which is all that an op's check reads; once that has passed, Bind finds their memory.
// Names, messages and views are borrowed for as long as this object lives.
class Tensors {
 public:
  using Staged = absl::InlinedVector<StagedTensor, 9>;

  // A tensor that was left out stays absent: the op's check knows whether it may be.
  void Input(absl::string_view name, const v1::Tensor& message, ExpertdTensor& view);

  struct Defaults {
    ExpertdDType dtype;
    ops::Dims shape;
  };
  // `reply` adds the response's field, and is called only if the output has no region.
  void Output(absl::string_view name, const v1::Tensor& message, ExpertdTensor& view,
              Defaults defaults, absl::FunctionRef<v1::Tensor*()> reply, Written written);

  // A cache is never staged. It comes before the other tensors, so that it picks the device.
  void Cache(const v1::IndexerCache& message, ExpertdIndexerCache& cache, op_table::Cache use);

  // Holds the first fault in the request. Those of its other fields go here too.
  ops::Checker& check() { return check_; }

  // Holds the regions, and checks storage, bounds, alignment, overlap and the reply's size.
  absl::Status Bind(const Lease& lease);

  // From its first element to the end of its last, summed over the tensors.
  uint64_t bytes() const;  // Without a cache, of which a call reads only part.
  bool has_inline_output() const;
  uint64_t reply_bytes() const { return reply_bytes_; }
  bool has_cache() const;
  // Fails unless `user` could run on them again and again with nothing prepared anew.
  absl::Status CheckReusable(const Device& user) const;

  // Of the first tensor in a device region, or null.
  Device* FirstDevice() const;

  // Fails if there is a cache that `user` cannot use in place.
  absl::Status CheckCacheIsOn(const Device& user) const;

  // Whether Prepare or WriteBack would take long enough to need a thread that may block.
  bool SlowToPrepare(Device& user) const;
  bool SlowToWriteBack() const;

  // Allocates inline outputs, pins host regions, and moves what lies on another device to the
  // host. Returns what `user` must still copy.
  absl::StatusOr<Staged> Prepare(Device& user);
  // Moves every tensor that lies on a device but `except` to the host.
  absl::Status MoveToHost(const Device* except);
  // Copies the outputs that were moved to their own devices.
  absl::Status WriteBack();

  // Lets go of the regions, and takes hold of them again. A handle is never given out twice, so the
  // views stay right.
  void LetGo();
  absl::Status Hold(const Lease& lease);

 private:
  struct Entry {
    absl::string_view name;
    const v1::Tensor* message;
    ExpertdTensor* view;
    bool output = false;
    v1::Tensor* reply = nullptr;  // Of an inline output.
    Written written = Written::kWhole;
    bool cache = false;
    uint64_t bytes = 0;  // From its first element to the end of its last.
    std::shared_ptr<Region> region;
    HostPages moved;       // Its copy, if it was moved to the host,
    ExpertdTensor origin;  // and from where.

    Device* device() const { return region == nullptr || moved ? nullptr : region->device(); }
    StagedTensor::Start start() const;
  };

  void Decode(absl::string_view name, const v1::Tensor& message, ExpertdTensor& view,
              Defaults defaults);
  absl::Status BindInline(Entry& entry);
  static absl::Status HoldRegion(Entry& entry, const Lease& lease);
  static absl::Status BindRegion(Entry& entry, const Lease& lease);
  absl::Status CheckOverlaps() const;

  ops::Checker check_;
  absl::InlinedVector<Entry, 9> entries_;
  uint64_t reply_bytes_ = 0;
  uint64_t lease_number_ = 0;
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_HANDLERS_TENSORS_H_
