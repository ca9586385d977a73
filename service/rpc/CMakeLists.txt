set(handlers device.cc fused_moe.cc memory.cc metrics.cc moe_align_block_size.cc moe_layer.cc moe_permute.cc
             moe_sum.cc moe_unpermute.cc plan.cc ring.cc route.cc weights.cc
             fp8_mqa_logits.cc fp8_paged_mqa_logits.cc gather_indexer_k_quant_cache.cc
             indexer_k_quant_and_cache.cc indexer_select.cc per_token_group_quant.cc
             top_k_per_row.cc)
set(path call.cc inline_memory.cc layer_use.cc probe.cc rings.cc session.cc submission.cc survey.cc
         tensors.cc)
set(grpc grpc_setup.cc health.cc inflate.cc methods.cc reflection.cc server.cc stream_rpcs.cc)

find_package(OpenSSL REQUIRED COMPONENTS SSL)
find_package(ZLIB REQUIRED)
expertd_library(expertd_rpc
  SOURCES accepted_socket.cc daemon.cc endpoint.cc listener.cc tls.cc ${grpc} ${path} ${handlers}
  PUBLIC expertd_device expertd_memory expertd_observe expertd_weights
  PRIVATE expertd_grpc expertd_ring absl::strings absl::synchronization gRPC::grpc++_reflection
          OpenSSL::SSL spdlog::spdlog ZLIB::ZLIB)
target_compile_definitions(expertd_rpc PUBLIC EXPERTD_VERSION="${PROJECT_VERSION}")

# A handler is a few dozen lines behind seconds of Protobuf headers, so they compile as one. So do
# the files that include gRPC.
set_target_properties(expertd_rpc PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${path} ${handlers} PROPERTIES UNITY_GROUP handlers)
set_source_files_properties(${grpc} PROPERTIES UNITY_GROUP grpc)
