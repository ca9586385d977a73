#include "kernels/gpu/common/experts.h"

#include <memory>
#include <new>

#include "kernels/gpu/common/transfer.h"
#include "kernels/image/pack.h"

namespace expertd::gpu {
namespace {

ExpertdCode PlaceExperts(ExpertdDevice* device, const ExpertdExpertsSpec* spec, void* memory,
                         ExpertdExperts** placed, ExpertdError* /*error*/) {
  const Images images = LayOutImages(*spec, memory);
  *placed = new ExpertdExperts{device, *spec, images.gate_up, images.down};
  return EXPERTD_OK;
}

ExpertdCode CreateExperts(ExpertdDevice* device, const ExpertdExpertsSpec* spec,
                          ExpertdExperts** created, uint64_t* bytes, ExpertdError* error) {
  *bytes = spec->experts * ImageBytes(*spec);
  ExpertdAllocation memory = {};
  if (const ExpertdCode code = ThisModule().allocate(device, *bytes, 0, &memory, error))
    return code;
  PlaceExperts(device, spec, memory.data, created, error);
  (*created)->memory = memory;
  return EXPERTD_OK;
}

ExpertdCode StoreExpert(ExpertdExperts* experts, int64_t index, const ExpertdExpertSource* source,
                        ExpertdError* error) {
  const int64_t bytes = experts->gate_up.image_bytes;
  const std::unique_ptr<char[]> image(new (std::nothrow) char[bytes]);
  if (image == nullptr) {
    return Fail(error, EXPERTD_RESOURCE_EXHAUSTED, "the host has no %.1f MiB to pack an expert in",
                bytes / 0x1p20);
  }
  PackImage(experts->spec, *source, image.get());
  Transfer transfer(experts->device, error);
  transfer.Copy(experts->gate_up.Panel(index, 0), image.get(), bytes);
  return transfer.code();
}

void DestroyExperts(ExpertdExperts* experts) {
  if (experts->memory.data != nullptr) ThisModule().release(experts->device, &experts->memory);
  delete experts;
}

}  // namespace

void AddExpertsFunctions(ExpertdModule& module) {
  module.create_experts = CreateExperts;
  module.place_experts = PlaceExperts;
  module.store_expert = StoreExpert;
  module.destroy_experts = DestroyExperts;
}

}  // namespace expertd::gpu
