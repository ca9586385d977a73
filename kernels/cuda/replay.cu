// Graphs and signals, which keep the host out of a short call's way.

#include <cuda.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstring>

#include "kernels/abi/support.h"
#include "kernels/cuda/launcher.cuh"

namespace expertd::cuda {
namespace {

// It starts only once every block of the grid before it has, which is what the notice tells. The
// gates need no fence: after the wait, the earlier grids' writes are in the device's memory.
__global__ void OpenGates(const __grid_constant__ ExpertdSignal signal) {
  const auto set = [&](uint32_t value) {
    for (int i = 0; i < signal.gate_count; ++i)
      *static_cast<volatile uint32_t*>(signal.gates[i]) = value;
  };
  if (signal.notice != 0) set(signal.notice);
  AwaitPredecessor();
  set(signal.value);
}

// A stream's write comes after a system-wide fence. Were it the kernel that wrote `done` too, a
// stream that waits at a gate would go on some 4 us later.
ExpertdCode Signal(ExpertdStream* stream, const ExpertdSignal* signal, ExpertdError* error) {
  static const auto write = reinterpret_cast<decltype(&cuStreamWriteValue32)>(
      dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuStreamWriteValue32_v2"));
  ExpertdSignal whole = {};  // A caller's may end before the notice.
  std::memcpy(&whole, signal, std::min(signal->struct_size, sizeof whole));
  Launcher launcher(*stream);
  launcher.Launch<OpenGates>({signal->gate_count > 0 ? 1 : 0, 1}, whole);
  EXPERTD_CUDA_TRY(launcher.result());
  const auto done = reinterpret_cast<CUdeviceptr>(signal->done);
  const CUresult result = write(stream->handle, done, signal->value, CU_STREAM_WRITE_VALUE_DEFAULT);
  if (result == CUDA_SUCCESS) return EXPERTD_OK;
  return Fail(error, EXPERTD_INTERNAL, "a stream's write failed with CUDA error %d", result);
}

// Relaxed, since other threads allocate and pin meanwhile.
ExpertdCode BeginGraph(ExpertdStream* stream, ExpertdError* error) {
  EXPERTD_CUDA_TRY(cudaSetDevice(stream->device->index));
  EXPERTD_CUDA_TRY(cudaStreamBeginCapture(stream->handle, cudaStreamCaptureModeRelaxed));
  return EXPERTD_OK;
}

ExpertdCode EndGraph(ExpertdStream* stream, ExpertdGraph** graph, ExpertdError* error) {
  cudaGraph_t captured;
  EXPERTD_CUDA_TRY(cudaStreamEndCapture(stream->handle, &captured));
  const cudaError_t made =
      cudaGraphInstantiateWithFlags(reinterpret_cast<cudaGraphExec_t*>(graph), captured, 0);
  cudaGraphDestroy(captured);
  return Translate(made, __func__, error);
}

ExpertdCode LaunchGraph(ExpertdStream* stream, ExpertdGraph* graph, ExpertdError* error) {
  EXPERTD_CUDA_TRY(cudaSetDevice(stream->device->index));
  EXPERTD_CUDA_TRY(cudaGraphLaunch(reinterpret_cast<cudaGraphExec_t>(graph), stream->handle));
  return EXPERTD_OK;
}

}  // namespace

void AddReplayFunctions(ExpertdModule& table) {
  table.signal = Signal;
  table.begin_graph = BeginGraph;
  table.end_graph = EndGraph;
  table.launch_graph = LaunchGraph;
  table.destroy_graph = [](ExpertdGraph* graph) {
    cudaGraphExecDestroy(reinterpret_cast<cudaGraphExec_t>(graph));
  };
}

}  // namespace expertd::cuda
