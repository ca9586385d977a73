# The weights of every GPU module, and what else HIP and XPU share. Their own compilers build the
# kernels in its headers.
expertd_library(expertd_gpu PLAIN SOURCES experts.cc self_check.cc PUBLIC expertd_image expertd_portable)
target_compile_options(expertd_gpu PRIVATE -Wno-unknown-pragmas)
set_target_properties(expertd_gpu PROPERTIES EXCLUDE_FROM_ALL ON)
