find_package(Threads REQUIRED)

# No file takes -m flags: see simd/base/baseline.h.
set(isa_sources simd/portable.cc)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  list(APPEND isa_sources runtime/amx_support.cc simd/amx.cc simd/amx_int8.cc simd/avx2.cc
       simd/avx512.cc simd/avx512_bf16.cc simd/avx512_vnni.cc simd/avx_vnni.cc)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  list(APPEND isa_sources simd/neon.cc simd/neon_bf16.cc simd/neon_dot.cc)
endif()
# Products are fused only where the source says so, which keeps a row's bits the
# same in every shape of tile. Without traps, loops that choose between floats vectorise.
set_source_files_properties(${isa_sources} PROPERTIES
  COMPILE_OPTIONS "-O3;-ffp-contract=off;-fno-math-errno;-fno-trapping-math")

file(GLOB op_sources CONFIGURE_DEPENDS indexer/*.cc moe/*.cc routing/*.cc)
expertd_library(expertd_cpu_ops PLAIN
  SOURCES kernels.cc ${isa_sources} ${op_sources}
          runtime/host.cc runtime/isa_choice.cc runtime/numa.cc runtime/pages.cc
          runtime/self_test.cc runtime/stream.cc runtime/thread_pool.cc
  PUBLIC expertd_image Threads::Threads)

expertd_module(cpu SOURCES module.cc PRIVATE expertd_cpu_ops)
