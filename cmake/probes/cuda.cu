// If nvcc builds this, it takes C++20 and this machine's standard library.

#include <cuda.h>
#include <cuda_fp8.h>

#include <algorithm>
#include <memory>
#include <span>

__global__ void Fill(float* out) { out[threadIdx.x] = 1; }

void Launch(std::span<float> out) { Fill<<<1, out.size()>>>(out.data()); }
