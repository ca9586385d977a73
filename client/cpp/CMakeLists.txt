set(grpc transport/buffer.cc transport/bulk.cc transport/connection.cc transport/grpc_channel.cc
         transport/ping_answerer.cc transport/rpc.cc)
set(messages client.cc ops/experts.cc ops/op_call.cc ops/ops.cc ops/plan.cc ops/region.cc wire/wire.cc
             transport/doors.cc transport/in_place.cc transport/ring.cc transport/ring_pool.cc)
set(shards shards/shard_set.cc shards/sharded_layer.cc shards/thread_pool.cc transport/addresses.cc)
set(streams cuda/capture.cc cuda/cuda_context.cc cuda/doorbell.cc cuda/pinned_words.cc
            cuda/poisoner.cc cuda/stream_channel.cc ordered/stream_channels.cc)
set(mapped mapped/cache_link.cc mapped/graph_keeper.cc mapped/holder.cc mapped/layer_mapper.cc
           mapped/mapped_call.cc mapped/mapped_gpu.cc mapped/mapped_indexer.cc
           mapped/mapped_launches.cc
           mapped/mapped_layer.cc mapped/operands.cc mapped/reporter.cc)
set(system daemon.cc base/fork.cc base/interrupt.cc cuda/cuda_driver.cc cuda/cuda_mapping.cc
           cuda/stream_mark.cc wire/host_tensor.cc ops/tensor.cc transport/mapping.cc)
expertd_library(expertd_client
  SOURCES shards/scatter.cc ${grpc} ${mapped} ${messages} ${shards} ${streams} ${system}
          # So that one archive has all that an installed client needs.
          $<TARGET_OBJECTS:expertd_layer> $<TARGET_OBJECTS:expertd_ops>
  PUBLIC absl::status absl::statusor absl::time
  PRIVATE expertd_proto $<BUILD_INTERFACE:expertd_ring> $<BUILD_INTERFACE:expertd_layer> gRPC::grpc++
          absl::cleanup absl::strings Threads::Threads ${CMAKE_DL_LIBS})
# Most of a file's time goes to gRPC's or Protobuf's headers, so those that share them compile as one.
set_target_properties(expertd_client PROPERTIES UNITY_BUILD_MODE GROUP)
set_source_files_properties(${streams} PROPERTIES UNITY_GROUP streams)
set_source_files_properties(${system} PROPERTIES UNITY_GROUP system)
set_source_files_properties(${grpc} PROPERTIES UNITY_GROUP grpc)
set_source_files_properties(${mapped} PROPERTIES UNITY_GROUP mapped)
set_source_files_properties(${messages} PROPERTIES UNITY_GROUP messages)
set_source_files_properties(${shards} PROPERTIES UNITY_GROUP shards)
set_source_files_properties(shards/scatter.cc PROPERTIES COMPILE_OPTIONS -O3)  # Vectorises the sum.
target_include_directories(expertd_client PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_definitions(expertd_client PRIVATE
  EXPERTD_INSTALLED_MODULES="${CMAKE_INSTALL_PREFIX}/${EXPERTD_MODULE_DIR}")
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
