set(grpc buffer.cc bulk.cc channel.cc connection.cc rpc.cc)
set(messages client.cc doors.cc experts.cc in_place.cc op_call.cc ops.cc plan.cc region.cc ring.cc
             ring_pool.cc wire.cc)
set(shards addresses.cc crew.cc fleet.cc sharded_layer.cc)
expertd_library(expertd_client
  SOURCES cuda_driver.cc cuda_mapping.cc daemon.cc fork.cc host_tensor.cc interrupt.cc mapping.cc
          scatter.cc stream_mark.cc tensor.cc ${grpc} ${messages} ${shards}
  PUBLIC absl::status absl::statusor absl::time
  PRIVATE expertd_proto $<BUILD_INTERFACE:expertd_ring> $<BUILD_INTERFACE:expertd_abi> gRPC::grpc++
          absl::cleanup absl::strings Threads::Threads ${CMAKE_DL_LIBS})
# Most of a file's time goes to gRPC's or Protobuf's headers, so those that share them compile as one.
set_target_properties(expertd_client PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set(lanes cuda_context.cc doorbell.cc lane.cc lanes.cc pinned_words.cc poisoner.cc)
target_sources(expertd_client PRIVATE ${lanes})
set_source_files_properties(${lanes} PROPERTIES UNITY_GROUP lanes)
set_source_files_properties(${grpc} PROPERTIES UNITY_GROUP grpc)
set_source_files_properties(${messages} PROPERTIES UNITY_GROUP messages)
set_source_files_properties(${shards} PROPERTIES UNITY_GROUP shards)
set_source_files_properties(scatter.cc PROPERTIES COMPILE_OPTIONS -O3)  # To vectorise the sum.
target_include_directories(expertd_client PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(expertd_client PUBLIC cxx_std_20)
set_target_properties(expertd_client PROPERTIES EXPORT_NAME client)
add_library(expertd::client ALIAS expertd_client)

# find_package(expertd), which gives expertd::client.
include(CMakePackageConfigHelpers)
set(package ${CMAKE_INSTALL_LIBDIR}/cmake/expertd)
write_basic_package_version_file(expertd-config-version.cmake COMPATIBILITY SameMajorVersion)
install(TARGETS expertd_client expertd_proto EXPORT expertd ARCHIVE COMPONENT development)
install(DIRECTORY include/ TYPE INCLUDE COMPONENT development)
install(EXPORT expertd NAMESPACE expertd:: FILE expertd-targets.cmake DESTINATION ${package}
        COMPONENT development)
install(FILES expertd-config.cmake ${CMAKE_CURRENT_BINARY_DIR}/expertd-config-version.cmake
        DESTINATION ${package} COMPONENT development)
