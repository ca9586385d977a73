expertd_library(expertd_abi)

# The daemon loads only modules with its own hash, so any change here parts old from new.
file(GLOB_RECURSE headers CONFIGURE_DEPENDS *.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${headers})
set(hash "")
foreach(header IN LISTS headers)
  file(SHA256 ${header} own)
  string(SHA256 hash "${hash}${own}")
endforeach()
string(SUBSTRING ${hash} 0 16 hash)
file(CONFIGURE OUTPUT expertd_abi_hash.h CONTENT "#define EXPERTD_ABI_HASH 0x@hash@ULL\n")
target_include_directories(expertd_abi INTERFACE $<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}>)
