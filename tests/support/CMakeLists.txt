# status.h needs GoogleTest, which a test links for itself; the rest serves the demo too.
expertd_library(expertd_test_support
  SOURCES checkpoint.cc files.cc
  PUBLIC expertd_random_checkpoint absl::status absl::statusor
  PRIVATE absl::strings absl::str_format)
target_compile_definitions(expertd_test_support PRIVATE EXPERTD_MODULE_DIR="${EXPERTD_MODULE_DIR}")

add_library(expertd_tsan OBJECT EXCLUDE_FROM_ALL tsan.cc)
