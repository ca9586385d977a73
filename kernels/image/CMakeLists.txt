expertd_library(expertd_image PLAIN SOURCES pack.cc PUBLIC expertd_abi)
