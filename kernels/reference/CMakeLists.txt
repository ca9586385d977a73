# The oracle of the tests and the demo. The daemon does not link it.
expertd_library(expertd_reference
  SOURCES fp8.cc fused_moe.cc moe_align_block_size.cc moe_layer.cc moe_permute.cc moe_sum.cc
          moe_unpermute.cc project.cc route.cc rows.cc weights.cc
          indexer/fp8_mqa_logits.cc indexer/fp8_paged_mqa_logits.cc
          indexer/gather_indexer_k_quant_cache.cc indexer/indexer_cache.cc
          indexer/indexer_k_quant_and_cache.cc indexer/indexer_select.cc
          indexer/per_token_group_quant.cc indexer/top_k_per_row.cc
  PUBLIC expertd_layer)
set_source_files_properties(rows.cc PROPERTIES COMPILE_OPTIONS -O3)
