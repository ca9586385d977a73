expertd_test(expertd_ops_test
  SOURCES check_test.cc quantised_test.cc reference_test.cc
  PRIVATE expertd_reference expertd_test_support)

expertd_test(op_table_test SOURCES op_table_test.cc PRIVATE expertd_common expertd_proto)
