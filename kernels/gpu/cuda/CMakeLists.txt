# The CUDA module. Each source gets the least restrictive targets that it can: plain
# machine code for every architecture asked for, and PTX for the newest so that later
# GPUs run it too. Only a file that uses an "a" target's instructions is built for it.

execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known)
set(architectures "")
foreach(architecture IN LISTS EXPERTD_CUDA_ARCHITECTURES)
  if(NOT architecture MATCHES "^[0-9]+$" OR architecture LESS 80)
    message(FATAL_ERROR "EXPERTD_CUDA_ARCHITECTURES has '${architecture}', but it takes "
                        "plain numbers from 80 up, such as 80;90;100")
  elseif(known MATCHES "sm_${architecture}\n")
    list(APPEND architectures ${architecture})
  else()
    message(STATUS "This nvcc does not know sm_${architecture}, which is left out")
  endif()
endforeach()
if(NOT architectures)
  message(FATAL_ERROR "This nvcc knows none of EXPERTD_CUDA_ARCHITECTURES")
endif()
list(SORT architectures COMPARE NATURAL)
list(GET architectures -1 newest)
list(TRANSFORM architectures REPLACE "(.+)" "-gencode=arch=compute_\\1,code=sm_\\1"
     OUTPUT_VARIABLE plain_targets)
list(APPEND plain_targets -gencode=arch=compute_${newest},code=compute_${newest})

set(kernels
    cached_call.cu
    indexer/scoring.cu
    mapped_call.cu
    moe/fused_moe.cu
    moe/gemm/mma_fp8.cu
    moe/gemm/mma_int4.cu
    moe/gemm/mma_int8.cu
    moe/gemm/mma_mxfp4.cu
    moe/gemm/mma_mxfp8.cu
    moe/gemm/mma_nvfp4.cu
    moe/gemm/mma_plain.cu
    moe/gemv_moe.cu
    portable.cu
    replay.cu
    routing/project.cu)
set_source_files_properties(${kernels} PROPERTIES COMPILE_OPTIONS "${plain_targets}")

expertd_module(cuda
  SOURCES device.cc module.cc ${kernels}
  PRIVATE expertd_gpu expertd_gpu_runtime CUDA::cudart_static ${CMAKE_DL_LIBS})

if(90 IN_LIST architectures)
  set(hopper_kernels
      indexer/logits_wgmma.cu
      moe/gemm/hopper/wgmma_fp8.cu
      moe/gemm/hopper/wgmma_int4.cu
      moe/gemm/hopper/wgmma_int8.cu
      moe/gemm/hopper/wgmma_mxfp4.cu
      moe/gemm/hopper/wgmma_mxfp8.cu
      moe/gemm/hopper/wgmma_nvfp4.cu
      moe/gemm/hopper/wgmma_plain.cu
      moe/sliced_moe.cu
      routing/router.cu)
  target_sources(expertd_cuda PRIVATE ${hopper_kernels})
  set_source_files_properties(${hopper_kernels} PROPERTIES
    COMPILE_OPTIONS -gencode=arch=compute_90a,code=sm_90a)
  target_compile_definitions(expertd_cuda PRIVATE EXPERTD_HAS_SM90A)
endif()
