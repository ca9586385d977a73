// What the files of the mock GPU module share. mock_gpu.cc describes the module.

#ifndef EXPERTD_TESTS_SERVICE_MOCK_GPU_H_
#define EXPERTD_TESTS_SERVICE_MOCK_GPU_H_

#include <cstdint>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include "kernels/abi/module.h"

struct ExpertdGraph {
  std::vector<std::function<ExpertdCode(ExpertdError*)>> nodes;
};

namespace expertd::test {

// The module that does the work.
const ExpertdModule& Cpu();

// Appends [event] to the events, and waits while the switch hold_EVENT is on.
void NoteAndHold(const std::string& event);

// While it is set, this thread's launches and copies go there, and do not run.
inline thread_local ExpertdGraph* capture = nullptr;

// A range of addresses becomes the device's memory, and ceases to be.
void AddBlock(const ExpertdDevice* device, void* data, uint64_t bytes);
void RemoveBlock(void* data);

ExpertdCode CreateStream(ExpertdDevice* device, ExpertdStream** stream, ExpertdError* error);

// Waits for the stream's work.
ExpertdCode Drain(ExpertdStream* stream, ExpertdError* error);

const ExpertdSharing& Sharing();
// A GPU can copy counters while a kernel adds to them. Here the two take turns.
inline std::mutex counters_mutex;

}  // namespace expertd::test

#endif  // EXPERTD_TESTS_SERVICE_MOCK_GPU_H_
