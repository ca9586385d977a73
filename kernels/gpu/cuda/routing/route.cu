#include "kernels/gpu/cuda/kernels.h"
#include "kernels/gpu/cuda/launcher.cuh"
#include "kernels/gpu/portable/routing/route_general.h"
#include "kernels/gpu/portable/routing/route_serial.h"
#include "kernels/gpu/portable/routing/route_threshold.h"

namespace expertd::cuda {

const ExpertdKernel* const* RouteKernels() {
  return KernelList<portable::RouteSerialKernel, portable::RouteThreshold16Kernel,
                    portable::RouteThreshold32Kernel, portable::RouteGeneralKernel>();
}

}  // namespace expertd::cuda
