add_executable(expertd_selftest main.cc report.cc)
expertd_expose_headers(expertd_selftest PRIVATE)
expertd_unity(expertd_selftest)
target_link_libraries(expertd_selftest PRIVATE expertd_cases absl::flags absl::flags_parse
                      absl::str_format absl::synchronization nlohmann_json::nlohmann_json)
target_compile_options(expertd_selftest PRIVATE -O0)
# Abseil's shared parser knows a bool flag by the address of a symbol, which must not be hidden.
set_target_properties(expertd_selftest PROPERTIES CXX_VISIBILITY_PRESET default)
install(TARGETS expertd_selftest RUNTIME COMPONENT runtime OPTIONAL)
