find_package(GTest REQUIRED)
expertd_precompiled(expertd_test_headers PRIVATE absl::statusor GTest::gmock
                    HEADERS ${EXPERTD_COMMON_HEADERS} <fstream> <future> <random> <gmock/gmock.h>)
target_compile_options(expertd_test_headers PRIVATE -O0)

foreach(folder IN ITEMS support ops cpu cuda hip lanes portable conformance weights cache
                        service doors ordered client faults fuzz demo bench)
  add_subdirectory(${folder})
endforeach()
