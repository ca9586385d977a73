# libFuzzer targets. Without its instrumentation they only mutate their seeds, which is what CTest
# does. Without libFuzzer their sources are still listed, for the linters.

find_library(EXPERTD_LIBFUZZER libFuzzer.a PATHS /usr/lib/llvm-19/lib)

add_library(expertd_fuzz OBJECT EXCLUDE_FROM_ALL target.cc)
expertd_expose_headers(expertd_fuzz PUBLIC)
target_link_libraries(expertd_fuzz PUBLIC expertd_test_support)
if(EXPERTD_SANITIZE MATCHES fuzzer)
  target_link_options(expertd_fuzz INTERFACE -fsanitize=fuzzer)
elseif(EXPERTD_LIBFUZZER)
  target_link_libraries(expertd_fuzz INTERFACE ${EXPERTD_LIBFUZZER})
endif()

add_library(expertd_fuzz_daemon STATIC EXCLUDE_FROM_ALL daemon.cc)
target_link_libraries(expertd_fuzz_daemon PUBLIC expertd_fuzz expertd_proto expertd_ring
                      expertd_ring_transport)
expertd_use_precompiled(expertd_fuzz_daemon expertd_headers)

foreach(name config npy request ring safetensors)
  add_executable(fuzz_${name} ${name}.cc)
  target_link_libraries(fuzz_${name} PRIVATE expertd_fuzz expertd_fuzz_daemon)
  expertd_use_precompiled(fuzz_${name} expertd_headers)
  add_dependencies(fuzz_${name} expertd_cpu)
  set(corpus ${CMAKE_CURRENT_BINARY_DIR}/seeds/${name})
  file(MAKE_DIRECTORY ${corpus})
  add_test(NAME fuzz_${name}
           COMMAND fuzz_${name} ${corpus} -seed=1 -keep_seed=1 -runs=10000 -timeout=60)
  if(NOT EXPERTD_LIBFUZZER)
    set_target_properties(fuzz_${name} PROPERTIES EXCLUDE_FROM_ALL ON)
    set_tests_properties(fuzz_${name} PROPERTIES DISABLED ON)
  endif()
endforeach()
target_link_libraries(fuzz_npy PRIVATE expertd_npy)
