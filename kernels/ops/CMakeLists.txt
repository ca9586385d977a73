expertd_library(expertd_ops
  SOURCES checker.cc experts.cc stacked_experts.cc status_record.cc step.cc tensor.cc
          weight_format.cc
          moe/fused_moe.cc moe/moe_align_block_size.cc moe/moe_permute.cc moe/moe_sum.cc
          moe/moe_unpermute.cc routing/project.cc routing/route.cc
          indexer/fp8_mqa_logits.cc indexer/fp8_paged_mqa_logits.cc
          indexer/gather_indexer_k_quant_cache.cc indexer/indexer_checks.cc
          indexer/indexer_k_quant_and_cache.cc indexer/indexer_select.cc
          indexer/per_token_group_quant.cc indexer/top_k_per_row.cc
  PUBLIC expertd_abi absl::inlined_vector absl::span absl::status absl::statusor absl::strings
  PRIVATE absl::algorithm_container)
set_source_files_properties(weight_format.cc PROPERTIES COMPILE_OPTIONS -O3)
