expertd_library(expertd_cache_traces SOURCES traces.cc PUBLIC expertd_cache)
expertd_test(cache_test SOURCES cpu_worker_test.cc dispatcher_test.cc policy_test.cc split_test.cc
  PRIVATE expertd_cache_traces expertd_service_harness)
add_dependencies(cache_test expertd_cpu)
