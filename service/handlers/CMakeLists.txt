expertd_library(expertd_handlers
  SOURCES call.cc daemon.cc held_layers.cc inline_memory.cc layer_use.cc model_loader.cc plan.cc
          precheck.cc probe.cc session.cc submission.cc tensors.cc ops/fused_moe.cc ops/indexer.cc
          ops/moe_layer.cc ops/route.cc ops/sort.cc resources/device.cc resources/mapping.cc
          resources/memory.cc resources/metrics.cc resources/weights.cc
  PUBLIC expertd_common expertd_memory expertd_models expertd_observe
  PRIVATE expertd_proto expertd_ring absl::cleanup absl::strings absl::synchronization
          spdlog::spdlog)
target_compile_definitions(expertd_handlers PUBLIC EXPERTD_VERSION="${PROJECT_VERSION}")
