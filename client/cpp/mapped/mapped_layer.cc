#include "client/cpp/mapped/mapped_layer.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "client/cpp/base/macros.h"
#include "kernels/layer/layer_memory.h"
#include "kernels/layer/module.h"

namespace expertd {
inline namespace api {

absl::StatusOr<std::shared_ptr<const MappedLayer>> MappedLayer::Map(
    std::shared_ptr<MappedGpu> gpu, Source source, const std::string& description) {
  std::optional<ops::Layer> view = layer::ReadLayerDescription(description);
  if (!view || !ops::Check(*view).ok() || layer::LayOutLayer(*view, nullptr).bytes > source.bytes) {
    return absl::InternalError(
        absl::StrCat("the daemon's description of layer ", source.number, " makes no sense"));
  }
  auto mapped = std::make_shared<MappedLayer>(std::move(gpu), std::move(source));
  mapped->view_ = *view;
  EXPERTD_CLIENT_TRY(mapped->gpu_->context().Run([&] { return mapped->Place(); }));
  EXPERTD_CLIENT_TRY(mapped->gpu_->RunAside([&](ExpertdStream* stream) {
    return CallModule(mapped->gpu_->module().fill, stream, mapped->counters_.data, uint8_t{0},
                      mapped->counter_bytes());
  }));
  return mapped;
}

MappedLayer::MappedLayer(std::shared_ptr<MappedGpu> gpu, Source source)
    : gpu_(std::move(gpu)), source_(std::move(source)) {}

absl::Status MappedLayer::Place() {
  const ExpertdSharing& sharing = gpu_->sharing();
  ExpertdDevice* const device = gpu_->device();
  void* data = nullptr;
  EXPERTD_CLIENT_TRY(
      CallModule(sharing.map_memory, device, source_.memory->get(), source_.bytes, &data));
  data_ = data;
  const layer::LayerMemory parts = layer::LayOutLayer(view_, data_);
  EXPERTD_CLIENT_TRY(
      CallModule(gpu_->module().place_experts, device, &view_.routed.spec, parts.routed, &routed_));
  if (parts.shared != nullptr) {
    EXPERTD_CLIENT_TRY(CallModule(gpu_->module().place_experts, device, &view_.shared.spec,
                                  parts.shared, &shared_));
  }
  view_.routed.handle = routed_;
  view_.shared.handle = shared_;
  return CallModule(gpu_->module().allocate, device, counter_bytes(), /*exported=*/0, &counters_);
}

MappedLayer::~MappedLayer() {
  const auto unmap = [this] {
    // Only a layer that has its counters can have been launched on.
    if (counters_.data != nullptr) {
      gpu_->context().cuda().context_synchronize();
      gpu_->module().release(gpu_->device(), &counters_);
    }
    for (ExpertdExperts* const experts : {routed_, shared_}) {
      if (experts != nullptr) gpu_->module().destroy_experts(experts);
    }
    if (data_ != nullptr) gpu_->sharing().unmap_memory(gpu_->device(), data_, source_.bytes);
    return absl::OkStatus();
  };
  gpu_->context().Run(unmap).IgnoreError();
}

absl::StatusOr<std::vector<uint64_t>> MappedLayer::ReadCounters() const {
  std::vector<uint64_t> words(counter_bytes() / sizeof(uint64_t));
  const ExpertdCopy copy = {words.data(), counters_.data, counter_bytes(), /*rows=*/1};
  EXPERTD_CLIENT_TRY(gpu_->RunAside(
      [&](ExpertdStream* stream) { return CallModule(gpu_->module().copy, stream, &copy); }));
  return words;
}

}  // namespace api
}  // namespace expertd
