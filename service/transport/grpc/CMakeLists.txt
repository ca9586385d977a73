find_package(OpenSSL REQUIRED COMPONENTS SSL)
find_package(ZLIB REQUIRED)

# It is compiled under the path by which other programs know it.
set(health ${CMAKE_CURRENT_BINARY_DIR}/grpc/health/v1/health.pb)
add_custom_command(
  OUTPUT ${health}.cc ${health}.h
  COMMAND protobuf::protoc -Igrpc/health/v1=${CMAKE_CURRENT_SOURCE_DIR}
          --cpp_out=${CMAKE_CURRENT_BINARY_DIR} grpc/health/v1/health.proto
  DEPENDS health.proto)
add_library(expertd_health_proto STATIC ${health}.cc)
target_include_directories(expertd_health_proto SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(expertd_health_proto PUBLIC protobuf::libprotobuf)
set_target_properties(expertd_health_proto PROPERTIES COMPILE_WARNING_AS_ERROR OFF)

expertd_library(expertd_grpc_transport
  SOURCES accepted_socket.cc endpoint.cc grpc_setup.cc health.cc inflate.cc listener.cc methods.cc
          reflection.cc rpc.cc server.cc stream_rpcs.cc tls.cc
  PUBLIC expertd_ring_transport
  PRIVATE expertd_grpc expertd_health_proto expertd_ring absl::strings absl::synchronization
          gRPC::grpc++_reflection OpenSSL::SSL spdlog::spdlog ZLIB::ZLIB)
