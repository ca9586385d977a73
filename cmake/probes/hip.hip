// If clang builds this, it suits HIP's headers and runtime, and finds the device libraries.

#include <hip/hip_runtime.h>

#include <span>

__global__ void Fill(float* out) { out[threadIdx.x] = expf(out[0]); }

void Launch(std::span<float> out) { Fill<<<1, out.size()>>>(out.data()); }
