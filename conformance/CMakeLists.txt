# The table of cases that every back end must pass. tests/conformance runs it on this build, and
# selftest/, which is installed, on a live daemon.

expertd_library(expertd_random_checkpoint SOURCES random_checkpoint.cc
                PRIVATE expertd_abi absl::strings)

# Optimised, unlike the table: it touches every element of every case.
expertd_library(expertd_comparator
  SOURCES arena.cc compare.cc comparator.cc quantised_weights.cc
  PUBLIC expertd_reference expertd_random_checkpoint)

# The table and its client.
expertd_library(expertd_cases PLAIN
  SOURCES indexer_inputs.cc inputs.cc remote.cc
          cases/batch_size_cases.cc cases/fused_moe_cases.cc cases/indexer_select_cases.cc
          cases/kernel_cases.cc cases/keys_cases.cc cases/logits_cases.cc cases/moe_layer_cases.cc
          cases/project_cases.cc cases/quantised_cases.cc cases/route_cases.cc cases/sort_cases.cc
          cases/sum_cases.cc cases/top_k_cases.cc
  PUBLIC expertd_client expertd_device expertd_comparator)
target_compile_options(expertd_cases PRIVATE -O0)
expertd_unity(expertd_cases)

add_subdirectory(selftest)
