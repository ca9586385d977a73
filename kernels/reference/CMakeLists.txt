# The oracle of the tests and the demo. The daemon does not link it.
file(GLOB indexer CONFIGURE_DEPENDS indexer/*.cc)
expertd_library(expertd_reference
  SOURCES fp8.cc fused_moe.cc moe_layer.cc project.cc route.cc rows.cc sort.cc weights.cc ${indexer}
  PUBLIC expertd_layer)
set_source_files_properties(rows.cc PROPERTIES COMPILE_OPTIONS -O3)
set_target_properties(expertd_reference PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${indexer} PROPERTIES UNITY_GROUP indexer)
