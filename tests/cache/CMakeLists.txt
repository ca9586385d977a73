expertd_library(expertd_cache_traces SOURCES traces.cc PUBLIC expertd_cache)
expertd_test(cache_test SOURCES dispatcher_test.cc policy_test.cc split_test.cc
  PRIVATE expertd_cache_traces expertd_test_support)
add_dependencies(cache_test expertd_cpu)
