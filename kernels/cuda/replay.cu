// Graphs and signals, which keep the host out of a short call's way.

#include "kernels/abi/support.h"
#include "kernels/cuda/launcher.cuh"

namespace expertd::cuda {
namespace {

// The gates need no fence: the earlier grids' writes are in the device's memory by now.
__global__ void Signal(const __grid_constant__ ExpertdSignal signal) {
  AwaitPredecessor();
  for (int i = 0; i < signal.gate_count; ++i) {
    *static_cast<volatile uint32_t*>(signal.gates[i]) = signal.value;
  }
  asm volatile("st.release.sys.u32 [%0], %1;" ::"l"(signal.done), "r"(signal.value) : "memory");
}

ExpertdCode LaunchSignal(ExpertdStream* stream, const ExpertdSignal* signal, ExpertdError* error) {
  Launcher launcher(*stream);
  launcher.Launch<Signal>({1, 1}, *signal);
  return Translate(launcher.result(), __func__, error);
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
  table.signal = LaunchSignal;
  table.begin_graph = BeginGraph;
  table.end_graph = EndGraph;
  table.launch_graph = LaunchGraph;
  table.destroy_graph = [](ExpertdGraph* graph) {
    cudaGraphExecDestroy(reinterpret_cast<cudaGraphExec_t>(graph));
  };
}

}  // namespace expertd::cuda
