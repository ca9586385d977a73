set(handlers device.cc fused_moe.cc memory.cc metrics.cc moe_align_block_size.cc moe_layer.cc moe_permute.cc
             moe_sum.cc moe_unpermute.cc plan.cc ring.cc route.cc weights.cc
             fp8_mqa_logits.cc fp8_paged_mqa_logits.cc gather_indexer_k_quant_cache.cc
             indexer_k_quant_and_cache.cc indexer_select.cc per_token_group_quant.cc
             top_k_per_row.cc)
set(path call.cc inline_memory.cc layer_use.cc probe.cc rings.cc session.cc submission.cc survey.cc
         tensors.cc)

find_package(OpenSSL REQUIRED COMPONENTS SSL)
expertd_library(expertd_rpc
  SOURCES daemon.cc endpoint.cc health.cc methods.cc reflection.cc server.cc stream_rpcs.cc tls.cc
          ${path} ${handlers}
  PUBLIC expertd_device expertd_memory expertd_observe expertd_weights
  PRIVATE expertd_grpc expertd_ring absl::strings absl::synchronization gRPC::grpc++_reflection
          OpenSSL::SSL)
target_compile_definitions(expertd_rpc PUBLIC EXPERTD_VERSION="${PROJECT_VERSION}")

# A handler is a few dozen lines behind seconds of Protobuf headers, so they compile as one. So do
# the files that include gRPC.
set_target_properties(expertd_rpc PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${path} ${handlers} PROPERTIES UNITY_GROUP handlers)
set_source_files_properties(health.cc methods.cc reflection.cc server.cc stream_rpcs.cc
                            PROPERTIES UNITY_GROUP grpc)
