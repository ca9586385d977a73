expertd_library(expertd_handlers
  SOURCES call.cc daemon.cc inline_memory.cc layer_use.cc precheck.cc probe.cc session.cc
          submission.cc tensors.cc ops/fp8_mqa_logits.cc ops/fp8_paged_mqa_logits.cc
          ops/fused_moe.cc ops/gather_indexer_k_quant_cache.cc ops/indexer_k_quant_and_cache.cc
          ops/indexer_select.cc ops/moe_align_block_size.cc ops/moe_layer.cc ops/moe_permute.cc
          ops/moe_sum.cc ops/moe_unpermute.cc ops/per_token_group_quant.cc ops/route.cc
          ops/top_k_per_row.cc resources/device.cc resources/memory.cc resources/metrics.cc
          resources/plan.cc resources/weights.cc
  PUBLIC expertd_memory expertd_models expertd_observe
  PRIVATE expertd_proto expertd_ring absl::strings absl::synchronization spdlog::spdlog)
set_target_properties(expertd_handlers PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_definitions(expertd_handlers PUBLIC EXPERTD_VERSION="${PROJECT_VERSION}")
