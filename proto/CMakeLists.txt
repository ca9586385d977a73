# expertd_proto holds the messages and expertd_grpc the service's stubs. They are
# apart because gRPC's headers are slow to compile, and few files need them.

set(topics device execute experts indexer mapping memory metrics route service sort tensor
           weights)
list(TRANSFORM topics REPLACE "(.+)" "${CMAKE_CURRENT_SOURCE_DIR}/expertd/v1/\\1.proto"
     OUTPUT_VARIABLE protos)
set(out ${CMAKE_CURRENT_BINARY_DIR})
list(TRANSFORM topics REPLACE "(.+)" "${out}/expertd/v1/\\1.pb.cc" OUTPUT_VARIABLE messages)
list(TRANSFORM topics REPLACE "(.+)" "${out}/expertd/v1/\\1.pb.h" OUTPUT_VARIABLE headers)
set(stubs ${out}/expertd/v1/service.grpc.pb)

add_custom_command(
  OUTPUT ${messages} ${headers}
  COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=${out} ${protos}
  DEPENDS ${protos})
add_custom_command(
  OUTPUT ${stubs}.cc ${stubs}.h
  COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --grpc_out=${out}
          --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>
          ${CMAKE_CURRENT_SOURCE_DIR}/expertd/v1/service.proto
  DEPENDS ${protos})

add_library(expertd_proto STATIC ${messages})
target_include_directories(expertd_proto SYSTEM PUBLIC $<BUILD_INTERFACE:${out}>)
target_link_libraries(expertd_proto PUBLIC protobuf::libprotobuf)
target_precompile_headers(expertd_proto PRIVATE
  <google/protobuf/generated_message_reflection.h> <google/protobuf/map_field_inl.h>
  <google/protobuf/reflection_ops.h> <google/protobuf/wire_format.h>)

add_library(expertd_grpc STATIC ${stubs}.cc)
target_link_libraries(expertd_grpc PUBLIC expertd_proto gRPC::grpc++)

# The ring's layout, with the headers that both of its ends use.
expertd_library(expertd_ring PUBLIC expertd_common)

set_target_properties(expertd_proto expertd_grpc PROPERTIES COMPILE_WARNING_AS_ERROR OFF)
install(FILES ${protos} expertd/v1/ring.h
        DESTINATION ${CMAKE_INSTALL_DATADIR}/expertd/proto/expertd/v1 COMPONENT runtime)
