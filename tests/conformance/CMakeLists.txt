expertd_test(expertd_comparator_test SOURCES comparator_test.cc PRIVATE expertd_comparator)

expertd_test(kernel_coverage_test SOURCES coverage_test.cc
             PRIVATE expertd_cases expertd_test_support)
add_dependencies(kernel_coverage_test expertd_cpu)

expertd_test(expertd_conformance NO_MAIN NO_RUN SOURCES direct.cc main.cc served.cc
             PRIVATE expertd_cases expertd_test_support)
add_dependencies(expertd_conformance expertd expertd_cpu)

# They only compute, so they give way to the tests beside them that wait for deadlines.
function(expertd_conformance_test name filter)
  add_test(NAME conformance_${name}
    COMMAND nice $<TARGET_FILE:expertd_conformance> --gtest_brief=1 --gtest_filter=${filter})
  set_tests_properties(conformance_${name} PROPERTIES
    SKIP_RETURN_CODE 77 TIMEOUT 3600 ENVIRONMENT "${ARGN}")
endfunction()

# An entry for each module, so that one whose device is absent shows as skipped.
foreach(module cpu cuda hip)
  expertd_conformance_test(${module} ${module}*)
endforeach()
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  # The instruction sets between the best and AVX2. One that is the best shows as skipped.
  foreach(isa avx512_bf16 avx512)
    expertd_conformance_test(cpu_${isa} cpu.*:cpu_cached.* EXPERTD_TEST_ISA=${isa})
  endforeach()
  # These two take only 4-bit and INT8 experts.
  set(integers cpu.FusedMoe/*fp4*:cpu.FusedMoe/*int4*:cpu.FusedMoe/*int8*)
  string(APPEND integers :cpu_cached.*fp4*:cpu_cached.*int4*:cpu_cached.*int8*)
  foreach(isa avx512_vnni avx_vnni)
    expertd_conformance_test(cpu_${isa} ${integers} EXPERTD_TEST_ISA=${isa})
  endforeach()
  # AMX on the model in tests/cpu, without the cases that it would be slow at or not take. Of f16
  # experts it takes only those whose codes are integers.
  function(expertd_amx_model_test name filter)
    expertd_conformance_test(${name} ${filter} EXPERTD_TEST_ISA=amx
      EXPERTD_TEST_MODULE_DIR=$<TARGET_FILE_DIR:expertd_cpu_amx_model>
      # A thread's tiles are allocated in the handler of its first tile instruction. TSan would
      # object, but that signal never interrupts malloc.
      TSAN_OPTIONS=report_signal_unsafe=0)
  endfunction()
  expertd_amx_model_test(cpu_amx_model
    cpu.FusedMoe/*:cpu.MoeLayer/*:cpu_cached.*-*/heavy_*:*f16*:*/f32_*:*_f32_t*:*_h384_t401)
  expertd_amx_model_test(cpu_amx_model_f16 cpu.FusedMoe/*_int*_f16_t2:cpu.FusedMoe/*fp4_f16_t16)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  expertd_conformance_test(cpu_neon cpu.FusedMoe/* EXPERTD_TEST_ISA=neon)
endif()
if(NOT TARGET expertd_lanes)
  expertd_conformance_test(xpu xpu*)
  return()
endif()

# On SYCL's CPU device. The daemon gets the whole table; the other suites leave out what is
# slowest, unless asked.
option(EXPERTD_ALL_LANES "Run every case at every width and on each model of an instruction" OFF)
set_tests_properties(kernel_coverage_test PROPERTIES ENVIRONMENT "${EXPERTD_LANES_ENVIRONMENT}")
set(on_cpu ${EXPERTD_LANES_ENVIRONMENT}
    EXPERTD_REQUIRE_DEVICES=xpu:0,lanes:0,lanes:1,lanes:2,lanes:3)
if(EXPERTD_ALL_LANES)
  set(modelled FusedMoe/* Fp8* IndexerSelect/*)
  set(but "")
else()
  set(modelled FusedMoe/kernels_bf16_* FusedMoe/silu_few FusedMoe/f16_few FusedMoe/t65_* FusedMoe/*mxfp4_bf16_t16
      Fp8MqaLogits/worked_example* Fp8MqaLogits/d129 Fp8MqaLogits/h96
      Fp8PagedMqaLogits/fnuz_preshuffled Fp8PagedMqaLogits/h64
      Fp8PagedMqaLogits/few_keys_* IndexerSelect/exact_decode)
  set(but -xpu.*/heavy_*:*.FusedMoe/heavy_*:lanes_*.FusedMoe/*many*:lanes_*.FusedMoe/seed_*)
  # One thread decodes a run of weights alone, at any width. Each format's merged case stays.
  string(APPEND but :lanes_*.FusedMoe/quantised_*_t*)
  # These have rows past 2^16, each of which is computed alone. The width cannot change that.
  foreach(op Fp8MqaLogits TopKPerRow PerTokenGroupQuant MoeSum MoeUnpermute)
    string(APPEND but :lanes_*.${op}/heavy_many_rows:lanes_*.${op}/heavy_many_tokens)
  endforeach()
endif()
list(TRANSFORM modelled PREPEND model_*.)
list(JOIN modelled : models)
expertd_conformance_test(xpu_inline xpu_inline.* ${on_cpu})
foreach(suite xpu lanes_32 lanes_64)
  expertd_conformance_test(${suite} ${suite}.*${but} ${on_cpu})
endforeach()
expertd_conformance_test(models ${models} ${on_cpu})
# In this order they reuse the kernels that the runtime has compiled.
set_tests_properties(conformance_xpu PROPERTIES DEPENDS conformance_xpu_inline)
set_tests_properties(conformance_lanes_32 conformance_lanes_64 conformance_models
                     PROPERTIES DEPENDS self_check_test)
# The longest start first, so that no core waits for them at the end.
set_tests_properties(conformance_lanes_64 PROPERTIES COST 270)
set_tests_properties(conformance_lanes_32 conformance_xpu_inline PROPERTIES COST 130)
