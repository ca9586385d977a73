# Memory and streams, in the names of CUDA's runtime. A module that links this compiles them for
# itself: HIP's against the headers in ../hip/as_cuda.
expertd_library(expertd_gpu_runtime PUBLIC expertd_abi)
target_sources(expertd_gpu_runtime INTERFACE memory.cc stream.cc)
