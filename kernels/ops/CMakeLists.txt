expertd_library(expertd_ops
  SOURCES checker.cc experts.cc stacked_experts.cc status_record.cc step.cc tensor.cc
          weight_format.cc
          fused_moe.cc indexer.cc routing.cc sort.cc
  PUBLIC expertd_abi absl::inlined_vector absl::span absl::status absl::statusor absl::strings
  PRIVATE expertd_common absl::algorithm_container)
set_source_files_properties(weight_format.cc PROPERTIES COMPILE_OPTIONS -O3)
