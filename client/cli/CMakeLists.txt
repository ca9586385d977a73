expertd_library(expertd_npy SOURCES npy.cc PUBLIC expertd_client PRIVATE absl::strings)

add_executable(expertctl bench.cc experts.cc help.cc main.cc measure.cc print.cc
               print_experts.cc route.cc selftest.cc snapshot.cc top.cc workloads.cc
               base/output.cc
               doctor/doctor.cc doctor/frontends.cc doctor/machine.cc doctor/reach.cc)
expertd_expose_headers(expertctl PRIVATE)
expertd_unity(expertctl)
target_link_libraries(expertctl PRIVATE expertd_client expertd_common expertd_npy absl::cleanup absl::flags
                      absl::flags_parse absl::flags_usage
                      absl::str_format absl::strings absl::synchronization
                      nlohmann_json::nlohmann_json)
target_compile_definitions(expertctl PRIVATE EXPERTD_VERSION="${PROJECT_VERSION}")
install(TARGETS expertctl RUNTIME COMPONENT runtime)
# Abseil's shared parser knows a bool flag by the address of a symbol, which must not be hidden.
set_target_properties(expertctl PROPERTIES CXX_VISIBILITY_PRESET default)
