expertd_test(doors_test
  SOURCES doors_test.cc merge_test.cc plan_test.cc ring_test.cc
  PRIVATE expertd_proto expertd_ring expertd_service_harness)
