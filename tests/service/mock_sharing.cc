// The mock GPU's side of mapped launches, for gated 16-bit experts without biases. Placed memory
// holds each expert's three matrices, from which a process that maps it makes the CPU's experts. A
// borrowed stream is one of the mock driver's, in tests/ordered.

#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "kernels/ops/status_record.h"
#include "kernels/ops/tensor.h"
#include "tests/service/mock_gpu.h"

namespace expertd::test {
namespace {

struct Place {
  ExpertdExpertsSpec spec;
  char* memory;

  static uint64_t MatrixBytes(const ExpertdExpertsSpec& spec) {
    return 2 * spec.hidden * spec.intermediate;
  }
  char* Expert(int64_t index) const { return memory + 3 * index * MatrixBytes(spec); }
};

std::mutex places_mutex;  // Guards both.
std::map<const ExpertdExperts*, Place> places;
std::map<char*, uint64_t> mapped;  // Their sizes.

std::string ImageOf(const ExpertdExpertSource& source) {
  std::string image;
  for (const ExpertdTensor& matrix : {source.gate.values, source.up.values, source.down.values}) {
    for (int64_t row = 0; row < matrix.shape[0]; ++row)
      image.append(static_cast<const char*>(ops::Address(matrix, {row, 0})), 2 * matrix.shape[1]);
  }
  return image;
}

ExpertdCode PlaceExperts(ExpertdDevice* device, const ExpertdExpertsSpec* spec, void* memory,
                         ExpertdExperts** experts, ExpertdError* error) {
  uint64_t unused = 0;
  if (const ExpertdCode code = Cpu().create_experts(device, spec, experts, &unused, error))
    return code;
  const Place place = {*spec, static_cast<char*>(memory)};
  const std::lock_guard lock(places_mutex);
  places[*experts] = place;
  const bool filled = std::ranges::any_of(mapped, [&](const auto& range) {
    return place.memory >= range.first && place.memory < range.first + range.second;
  });
  for (int64_t e = 0; filled && e < spec->experts; ++e) {
    const auto matrix = [&](int which, int64_t rows, int64_t columns) {
      return ExpertdMatrixSource{ops::DenseView(place.Expert(e) + which * Place::MatrixBytes(*spec),
                                                spec->dtype, {rows, columns})};
    };
    const ExpertdExpertSource source = {matrix(0, spec->intermediate, spec->hidden),
                                        matrix(1, spec->intermediate, spec->hidden),
                                        matrix(2, spec->hidden, spec->intermediate)};
    if (const ExpertdCode code = Cpu().store_expert(*experts, e, &source, error)) return code;
  }
  return EXPERTD_OK;
}

ExpertdCode CompareExpert(ExpertdExperts* experts, int64_t index, const ExpertdExpertSource* source,
                          int32_t* same, ExpertdError* /*error*/) {
  const std::string image = ImageOf(*source);
  const std::lock_guard lock(places_mutex);
  *same = std::memcmp(places.at(experts).Expert(index), image.data(), image.size()) == 0;
  return EXPERTD_OK;
}

ExpertdCode MapMemory(ExpertdDevice* device, int32_t fd, uint64_t bytes, void** data,
                      ExpertdError* error) {
  *data = mmap(nullptr, bytes, PROT_READ, MAP_SHARED, fd, 0);
  if (*data == MAP_FAILED) return Fail(error, EXPERTD_INTERNAL, "it cannot be mapped");
  AddBlock(device, *data, bytes);
  const std::lock_guard lock(places_mutex);
  mapped[static_cast<char*>(*data)] = bytes;
  return EXPERTD_OK;
}

void UnmapMemory(ExpertdDevice* /*device*/, void* data, uint64_t bytes) {
  RemoveBlock(data);
  const std::lock_guard lock(places_mutex);
  mapped.erase(static_cast<char*>(data));
  munmap(data, bytes);
}

thread_local void* borrowed = nullptr;

ExpertdStream* BorrowStream(ExpertdDevice* device, void* native) {
  ExpertdStream* stream = nullptr;
  ExpertdError error;
  CreateStream(device, &stream, &error);
  borrowed = native;
  capture = new ExpertdGraph;
  return stream;
}

void ReturnStream(ExpertdStream* returned) {
  using Enqueue = void(void* stream, const std::function<void()>* work);
  const std::shared_ptr<ExpertdStream> stream(returned, Cpu().destroy_stream);
  const std::shared_ptr<ExpertdGraph> graph(std::exchange(capture, nullptr));
  const std::function<void()> work = [stream, graph] {
    for (const auto& node : graph->nodes) {
      ExpertdError error;
      if (node(&error) || Drain(stream.get(), &error)) std::abort();
    }
  };
  reinterpret_cast<Enqueue*>(dlsym(RTLD_DEFAULT, "EnqueueOnMockStream"))(borrowed, &work);
}

void EndCall(const ExpertdCallEnd& end) {
  const std::lock_guard lock(counters_mutex);
  ++end.counts->calls;
  end.counts->tokens += end.tokens;
  for (int64_t i = 0; Present(end.ids) && i < ops::ElementCount(end.ids); ++i) {
    const int64_t id = ops::LoadInt(end.ids, {i / end.ids.shape[1], i % end.ids.shape[1]});
    if (id < 0 || id >= end.experts) continue;
    ++end.expert_tokens[id];
    ++end.expert_tokens[end.experts];
  }
  if (end.status == nullptr || !ops::ReadStatus(*end.status)) return;
  for (int64_t token = 0; token < end.tokens; ++token) {
    std::memset(ops::Address(end.out, {token, 0}), 0xff,
                end.out.shape[1] * ElementBytes(end.out.dtype));
  }
  ++end.counts->failures;
  if (std::atomic_ref(end.failure->state) != EXPERTD_NO_FAILURE) return;
  end.failure->record = *end.status;
  end.failure->label = end.label;
  std::atomic_ref(end.failure->state) = EXPERTD_HAS_FAILURE;
}

ExpertdCode Append(const std::function<void()>& work) {
  capture->nodes.emplace_back([work](ExpertdError*) { return work(), EXPERTD_OK; });
  return EXPERTD_OK;
}

}  // namespace

const ExpertdSharing& Sharing() {
  static constexpr ExpertdSharing kSharing = {
      .experts_bytes = [](const ExpertdExpertsSpec* spec) -> uint64_t {
        return 3 * spec->experts * Place::MatrixBytes(*spec);
      },
      .place_experts = PlaceExperts,
      .compare_expert = CompareExpert,
      .map_memory = MapMemory,
      .unmap_memory = UnmapMemory,
      .borrow_stream = BorrowStream,
      .return_stream = ReturnStream,
      .begin_call = [](ExpertdStream*, ExpertdStatusRecord* record,
                       ExpertdError*) { return Append([record] { ops::ResetStatus(*record); }); },
      .end_call = [](ExpertdStream*, const ExpertdCallEnd* end,
                     ExpertdError*) { return Append([own = *end] { EndCall(own); }); },
  };
  return kSharing;
}

void StoreInPlace(ExpertdExperts* experts, int64_t index, const ExpertdExpertSource& source) {
  const std::lock_guard lock(places_mutex);
  if (const auto place = places.find(experts); place != places.end())
    ImageOf(source).copy(place->second.Expert(index), std::string::npos);
}

void ForgetPlace(ExpertdExperts* experts) {
  const std::lock_guard lock(places_mutex);
  places.erase(experts);
}

}  // namespace expertd::test
