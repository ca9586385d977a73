expertd_library(expertd_abi)

# A program loads only modules with its own hash, so any change here parts old from new. So does one
# in kernels/layer, on which the daemon and a frontend that maps its weights must agree.
file(GLOB_RECURSE headers CONFIGURE_DEPENDS *.h ../layer/*.h ../layer/*.cc)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${headers})
set(hash "")
foreach(header IN LISTS headers)
  file(SHA256 ${header} own)
  string(SHA256 hash "${hash}${own}")
endforeach()
string(SUBSTRING ${hash} 0 16 hash)
file(CONFIGURE OUTPUT expertd_abi_hash.h CONTENT "#define EXPERTD_ABI_HASH 0x@hash@ULL\n")
target_include_directories(expertd_abi INTERFACE $<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}>)
