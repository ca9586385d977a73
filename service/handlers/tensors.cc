#include "service/handlers/tensors.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "service/base/status.h"
#include "service/device/staging.h"
#include "service/handlers/inline_memory.h"

namespace expertd::service {
namespace {

// Zeroing or serialising more than this would keep other calls waiting.
constexpr uint64_t kSmallReply = 256 << 10;

// Whether two tensors in one region are column ranges of one matrix that do not meet.
bool SideBySide(const ExpertdTensor& a, const ExpertdTensor& b) {
  if (a.rank < 2 || b.rank < 2) return false;
  const int64_t pitch = a.strides[0] * ElementBytes(a.dtype);
  if (pitch == 0 || pitch != b.strides[0] * ElementBytes(b.dtype)) return false;
  const int64_t distance = static_cast<char*>(b.data) - static_cast<char*>(a.data);
  const uint64_t b_column = (distance % pitch + pitch) % pitch;
  const auto width = [](const ExpertdTensor& t) { return *ops::ByteSpan("", ops::Select(t, 0)); };
  return b_column >= width(a) && b_column + width(b) <= static_cast<uint64_t>(pitch);
}

absl::Status CopyNow(Device& device, const ExpertdTensor& to, const ExpertdTensor& from) {
  EXPERTD_ASSIGN_OR_RETURN(Stream stream, device.CreateStream());
  EXPERTD_RETURN_IF_ERROR(CopyTensor(stream, to, from));
  return stream.Synchronize();
}

}  // namespace

void Tensors::Decode(absl::string_view name, const v1::Tensor& message, ExpertdTensor& view,
                     Defaults defaults) {
  const int dtype = message.dtype();
  const ops::Dims shape = message.shape().empty() ? defaults.shape : ops::Dims(message.shape());
  check_.Require(v1::DType_IsValid(dtype), name, " has the unknown dtype ", dtype);
  check_.Size(name, shape.size(), "dimensions", 1, EXPERTD_MAX_RANK);
  check_.Require(message.strides().empty() || std::cmp_equal(message.strides_size(), shape.size()),
                 name, " has ", message.strides_size(), " strides, but ", shape.size(),
                 " dimensions");
  if (!check_.ok()) return;
  view = ops::DenseView(nullptr, dtype == 0 ? defaults.dtype : ExpertdDType(dtype), shape);
  for (int i = 0; i < message.strides_size(); ++i) {
    // Frameworks leave any number in the stride of a dimension that is never stepped along.
    if (shape[i] > 1) view.strides[i] = message.strides(i);
  }
}

void Tensors::Input(absl::string_view name, const v1::Tensor& message, ExpertdTensor& view) {
  const bool described = message.dtype() != v1::DTYPE_UNSPECIFIED;
  if (!described && message.shape().empty() && !message.has_region() && !message.has_data()) return;
  check_.Require(described, name, " has no dtype");
  Decode(name, message, view, {});
  // Now, so that a handler can compute with an input's sizes.
  if (check_.ok()) check_.Add(ops::ByteSpan(name, view).status());
  if (!check_.ok()) view = {};
  entries_.push_back({name, &message, &view});
}

void Tensors::Output(absl::string_view name, const v1::Tensor& message, ExpertdTensor& view,
                     Defaults defaults, absl::FunctionRef<v1::Tensor*()> reply, Written written) {
  Decode(name, message, view, defaults);
  entries_.push_back(
      {name, &message, &view, true, message.has_region() ? nullptr : reply(), written});
}

void Tensors::Cache(const v1::IndexerCache& message, ExpertdIndexerCache& cache,
                    op_table::Cache use) {
  const int format = message.format();
  check_.Require(v1::DType_IsValid(format), "the cache has the unknown format ", format);
  check_.Require(message.has_blocks(), "cache is missing");
  check_.Require(message.blocks().has_region(),
                 "cache is not in a region, but it is used in place and must be");
  Input("cache", message.blocks(), cache.blocks);
  if (!check_.ok()) return;
  cache.format = format == v1::DTYPE_UNSPECIFIED ? EXPERTD_F8_E4M3FN : ExpertdDType(format);
  cache.preshuffled = message.preshuffled();
  entries_.back().output = use == op_table::Cache::kStoresKeys;
  entries_.back().cache = true;
}

absl::Status Tensors::Bind(const Lease& lease) {
  lease_number_ = lease.number();
  for (Entry& entry : entries_) {
    EXPERTD_ASSIGN_OR_RETURN(entry.bytes, ops::ByteSpan(entry.name, *entry.view));
    EXPERTD_RETURN_IF_ERROR(entry.message->has_region() ? BindRegion(entry, lease)
                                                        : BindInline(entry));
  }
  return CheckOverlaps();
}

absl::Status Tensors::BindInline(Entry& entry) {
  const std::string& data = entry.message->data();
  const bool dense = ops::IsDense(*entry.view);
  if (!entry.output) {
    check_.Require(entry.message->has_data() || entry.bytes == 0, entry.name,
                   " has neither a region nor data");
    // The last row of a strided tensor may come with its gap.
    check_.Require(data.size() == entry.bytes ||
                       (data.size() > entry.bytes && !entry.message->strides().empty()),
                   entry.name, " has ", data.size(), " bytes of data, but needs ", entry.bytes);
    entry.view->data = const_cast<char*>(data.data());
    return check_.status();
  }
  check_.Require(data.empty(), entry.name, " is an output, but has data");
  check_.Require(dense, entry.name, " has strides with gaps, which need a region");
  if (check_.ok() && entry.bytes > kMaxReplyData - reply_bytes_) {
    return absl::ResourceExhaustedError(
        absl::StrCat(entry.name, " brings the reply to ", reply_bytes_ + entry.bytes,
                     " bytes, but the limit is ", kMaxReplyData, ": give it a region"));
  }
  reply_bytes_ += entry.bytes;
  return check_.status();
}

absl::Status Tensors::HoldRegion(Entry& entry, const Lease& lease) {
  absl::StatusOr<std::shared_ptr<Region>> region =
      lease.Find<Region>("region", entry.message->region().region());
  if (!region.ok()) {
    return {region.status().code(), absl::StrCat(entry.name, ": ", region.status().message())};
  }
  entry.region = *std::move(region);
  return absl::OkStatus();
}

absl::Status Tensors::BindRegion(Entry& entry, const Lease& lease) {
  EXPERTD_RETURN_IF_ERROR(HoldRegion(entry, lease));
  const v1::RegionOffset& place = entry.message->region();
  EXPERTD_ASSIGN_OR_RETURN(entry.view->data,
                           entry.region->Locate(entry.name, place.offset(), entry.bytes));
  const int element = ElementBytes(entry.view->dtype);
  if (place.offset() % element == 0) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(entry.name, " has offset ", place.offset(),
                                                 ", which is not a multiple of its ", element,
                                                 "-byte elements"));
}

absl::Status Tensors::CheckOverlaps() const {
  for (const Entry& output : entries_) {
    if (!output.output || output.region == nullptr || output.bytes == 0) continue;
    const uint64_t begin = output.message->region().offset();
    for (const Entry& other : entries_) {
      if (&other == &output || other.region != output.region || other.bytes == 0) continue;
      const uint64_t other_begin = other.message->region().offset();
      if (begin >= other_begin + other.bytes || other_begin >= begin + output.bytes) continue;
      if (SideBySide(*output.view, *other.view)) continue;
      return absl::InvalidArgumentError(
          absl::StrCat(output.name, " (", output.bytes, " bytes at offset ", begin, ") overlaps ",
                       other.name, " (", other.bytes, " bytes at offset ", other_begin, ")"));
    }
  }
  return absl::OkStatus();
}

void Tensors::LetGo() {
  for (Entry& entry : entries_) {
    entry.region.reset();
    entry.moved.reset();
  }
}

absl::Status Tensors::Hold(const Lease& lease) {
  for (Entry& entry : entries_) EXPERTD_RETURN_IF_ERROR(HoldRegion(entry, lease));
  return absl::OkStatus();
}

uint64_t Tensors::bytes() const {
  uint64_t sum = 0;
  for (const Entry& entry : entries_) sum += entry.cache ? 0 : entry.bytes;
  return sum;
}

bool Tensors::has_inline_output() const { return std::ranges::any_of(entries_, &Entry::reply); }

bool Tensors::has_cache() const { return std::ranges::any_of(entries_, &Entry::cache); }

absl::Status Tensors::CheckReusable(const Device& user) const {
  for (const Entry& entry : entries_) {
    if (entry.region == nullptr) {
      return absl::InvalidArgumentError(absl::StrCat(entry.name, " is not in a region"));
    }
    if (entry.device() != nullptr && entry.device() != &user) {
      return absl::InvalidArgumentError(absl::StrCat(entry.name, " is on ", entry.device()->name(),
                                                     ", but the op runs on ", user.name()));
    }
  }
  return absl::OkStatus();
}

Device* Tensors::FirstDevice() const {
  const auto first = std::ranges::find_if(entries_, &Entry::device);
  return first == entries_.end() ? nullptr : first->device();
}

absl::Status Tensors::CheckCacheIsOn(const Device& user) const {
  const auto cache = std::ranges::find_if(entries_, &Entry::cache);
  if (cache == entries_.end()) return absl::OkStatus();
  const Device* const home = cache->device();
  if (home == nullptr ? user.is_host() : home == &user) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("cache is in a region of ", home == nullptr ? "host memory" : home->name(),
                   ", but the call runs on ", user.name(), ", and a cache is used in place"));
}

StagedTensor::Start Tensors::Entry::start() const {
  if (!output || (written == Written::kInPart && region != nullptr)) {
    return StagedTensor::Start::kContents;
  }
  // A failed call has no reply, but it does write to its regions.
  const bool covered = written == Written::kWhole || (written == Written::kUnlessFailed && reply);
  return covered ? StagedTensor::Start::kAnything : StagedTensor::Start::kZeros;
}

bool Tensors::SlowToPrepare(Device& user) const {
  return reply_bytes_ > kSmallReply || std::ranges::any_of(entries_, [&](const Entry& entry) {
           if (entry.device() != nullptr) return entry.device() != &user;
           return entry.region != nullptr && entry.region->WantsPinning(user);
         });
}

bool Tensors::SlowToWriteBack() const {
  return reply_bytes_ > kSmallReply ||
         std::ranges::any_of(entries_, [](const Entry& entry) { return entry.moved != nullptr; });
}

absl::StatusOr<Tensors::Staged> Tensors::Prepare(Device& user) {
  EXPERTD_RETURN_IF_ERROR(MoveToHost(&user));
  Staged staged;
  for (Entry& entry : entries_) {
    ExpertdTensor& view = *entry.view;
    if (entry.region != nullptr) entry.region->PinFor(user);
    if (entry.reply != nullptr) {
      entry.reply->set_dtype(static_cast<v1::DType>(view.dtype));
      entry.reply->mutable_shape()->Add(view.shape, view.shape + view.rank);
      const uint64_t heir = entry.start() == StagedTensor::Start::kAnything ? lease_number_ : 0;
      EXPERTD_ASSIGN_OR_RETURN(auto data, NewInlineBuffer(entry.name, entry.bytes, heir));
      view.data = data->data();
      entry.reply->set_allocated_data(data.release());
    }
    if (!user.is_host() && entry.device() != &user) {
      staged.push_back({view, &view, entry.output, entry.start()});
    }
  }
  return staged;
}

absl::Status Tensors::MoveToHost(const Device* except) {
  for (Entry& entry : entries_) {
    Device* const device = entry.device();
    if (device == nullptr || device == except || entry.bytes == 0) continue;
    const StagedLayout layout = LayOutCopy(*entry.view);
    EXPERTD_ASSIGN_OR_RETURN(entry.moved, AllocateHostPages(entry.name, layout.bytes));
    entry.origin = std::exchange(*entry.view, layout.view);
    entry.view->data = entry.moved.get();
    if (entry.start() == StagedTensor::Start::kContents) {
      EXPERTD_RETURN_IF_ERROR(CopyNow(*device, *entry.view, entry.origin));
    }
  }
  return absl::OkStatus();
}

absl::Status Tensors::WriteBack() {
  for (const Entry& entry : entries_) {
    if (!entry.output || entry.moved == nullptr) continue;
    ExpertdTensor copy = LayOutCopy(entry.origin).view;
    copy.data = entry.moved.get();
    EXPERTD_RETURN_IF_ERROR(CopyNow(*entry.region->device(), entry.origin, copy));
  }
  return absl::OkStatus();
}

}  // namespace expertd::service
