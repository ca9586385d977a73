// Graphs and signals, which keep the host out of a short call's way.

#include <cuda.h>
#include <dlfcn.h>

#include <memory>
#include <utility>
#include <vector>

#include "kernels/abi/base/support.h"
#include "kernels/gpu/cuda/launcher.cuh"

// A graph of kernels alone is launched over 1 us sooner, so its signals' writes come after it.
struct ExpertdGraph {
  cudaGraphExec_t kernels = nullptr;
  std::vector<ExpertdSignal> signals;
};

namespace expertd::cuda {
namespace {

// It starts only once every block of the grid before it has, which is what the early value tells.
// The flags need no fence: after the wait, the earlier grids' writes are in the device's memory.
__global__ void SetFlags(const __grid_constant__ ExpertdSignal signal) {
  const auto set = [&](uint32_t value) {
    for (int i = 0; i < signal.flag_count; ++i)
      *static_cast<volatile uint32_t*>(signal.flags[i]) = value;
  };
  if (signal.early_value != 0) set(signal.early_value);
  AwaitPredecessor();
  set(signal.value);
}

// A stream's write comes after a system-wide fence. Were it the kernel that wrote `done` too, a
// stream that waits on a flag would go on some 4 us later.
ExpertdCode WriteDone(ExpertdStream* stream, const ExpertdSignal& signal, ExpertdError* error) {
  static const auto write = reinterpret_cast<decltype(&cuStreamWriteValue32)>(
      dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuStreamWriteValue32_v2"));
  const auto done = reinterpret_cast<CUdeviceptr>(signal.done);
  const CUresult result = write(stream->handle, done, signal.value, CU_STREAM_WRITE_VALUE_DEFAULT);
  if (result == CUDA_SUCCESS) return EXPERTD_OK;
  return Fail(error, EXPERTD_UNAVAILABLE, "a stream's write failed with CUDA error %d", result);
}

ExpertdCode Signal(ExpertdStream* stream, const ExpertdSignal* given, ExpertdError* error) {
  const ExpertdSignal& signal = *given;
  Launcher launcher(*stream);
  launcher.Launch<SetFlags>({signal.flag_count > 0 ? 1 : 0, 1}, signal);
  EXPERTD_CUDA_TRY(launcher.result());
  if (stream->capture == nullptr) return WriteDone(stream, signal, error);
  stream->capture->signals.push_back(signal);
  return EXPERTD_OK;
}

// Relaxed, since other threads allocate and pin meanwhile.
ExpertdCode BeginGraph(ExpertdStream* stream, ExpertdError* error) {
  EXPERTD_CUDA_TRY(cudaSetDevice(stream->device->index));
  EXPERTD_CUDA_TRY(cudaStreamBeginCapture(stream->handle, cudaStreamCaptureModeRelaxed));
  stream->capture = new ExpertdGraph;
  return EXPERTD_OK;
}

ExpertdCode EndGraph(ExpertdStream* stream, ExpertdGraph** graph, ExpertdError* error) {
  std::unique_ptr<ExpertdGraph> made(std::exchange(stream->capture, nullptr));
  cudaGraph_t captured;
  EXPERTD_CUDA_TRY(cudaStreamEndCapture(stream->handle, &captured));
  const cudaError_t instantiated = cudaGraphInstantiateWithFlags(&made->kernels, captured, 0);
  cudaGraphDestroy(captured);
  EXPERTD_CUDA_TRY(instantiated);
  *graph = made.release();
  return EXPERTD_OK;
}

ExpertdCode LaunchGraph(ExpertdStream* stream, ExpertdGraph* graph, ExpertdError* error) {
  EXPERTD_CUDA_TRY(cudaSetDevice(stream->device->index));
  EXPERTD_CUDA_TRY(cudaGraphLaunch(graph->kernels, stream->handle));
  for (const ExpertdSignal& signal : graph->signals) {
    if (const ExpertdCode code = WriteDone(stream, signal, error)) return code;
  }
  return EXPERTD_OK;
}

}  // namespace

void AddReplayFunctions(ExpertdModule& table) {
  table.signal = Signal;
  table.begin_graph = BeginGraph;
  table.end_graph = EndGraph;
  table.launch_graph = LaunchGraph;
  table.destroy_graph = [](ExpertdGraph* graph) {
    cudaGraphExecDestroy(graph->kernels);
    delete graph;
  };
}

}  // namespace expertd::cuda
