find_package(OpenSSL REQUIRED COMPONENTS SSL)
find_package(ZLIB REQUIRED)

expertd_library(expertd_grpc_transport
  SOURCES accepted_socket.cc endpoint.cc grpc_setup.cc health.cc inflate.cc listener.cc methods.cc
          reflection.cc rpc.cc server.cc stream_rpcs.cc tls.cc
  PUBLIC expertd_ring_transport
  PRIVATE expertd_grpc expertd_ring absl::strings absl::synchronization gRPC::grpc++_reflection
          OpenSSL::SSL spdlog::spdlog ZLIB::ZLIB)
