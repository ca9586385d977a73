find_package(Threads REQUIRED)

# No file takes -m flags: see simd/baseline.h.
set(isa_sources simd/portable.cc)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  list(APPEND isa_sources runtime/amx_support.cc simd/amx.cc simd/avx2.cc simd/avx512.cc
       simd/avx512_bf16.cc)
endif()
# Products are fused only where the source says so, which keeps a row's bits the
# same in every shape of tile. Without traps, loops that choose between floats vectorise.
set_source_files_properties(${isa_sources} PROPERTIES
  COMPILE_OPTIONS "-O3;-ffp-contract=off;-fno-math-errno;-fno-trapping-math")

expertd_library(expertd_cpu_ops
  SOURCES kernels.cc ${isa_sources}
          runtime/host.cc runtime/isa_choice.cc runtime/numa.cc runtime/pages.cc
          runtime/self_test.cc runtime/stream.cc runtime/thread_pool.cc
          moe/experts.cc moe/fused_moe.cc moe/moe_align_block_size.cc moe/moe_permute.cc
          moe/moe_sum.cc moe/moe_unpermute.cc moe/pack.cc moe/panel_queue.cc moe/sort.cc
          routing/project.cc routing/route.cc
          indexer/fp8_mqa_logits.cc indexer/fp8_paged_mqa_logits.cc
          indexer/gather_indexer_k_quant_cache.cc indexer/indexer_k_quant_and_cache.cc
          indexer/indexer_select.cc indexer/paging.cc indexer/per_token_group_quant.cc
          indexer/scorer.cc indexer/top_k_per_row.cc
  PUBLIC expertd_abi Threads::Threads)

expertd_module(cpu SOURCES module.cc PRIVATE expertd_cpu_ops)
