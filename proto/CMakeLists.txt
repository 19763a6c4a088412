set(messages stored/checkpoint stored/controller stored/run stored/tensorboard v1/error v1/job
             v1/job_detail v1/progress v1/status wire/actors wire/batch wire/calls wire/control
             wire/vitals)
set(services wire/services)
set(out ${CMAKE_CURRENT_BINARY_DIR})

foreach(name IN LISTS messages services)
  list(APPEND schemas ${CMAKE_CURRENT_SOURCE_DIR}/rankherd/${name}.proto)
  list(APPEND message_files ${out}/rankherd/${name}.pb.cc ${out}/rankherd/${name}.pb.h)
endforeach()
set(service_files ${out}/rankherd/${services}.grpc.pb.cc ${out}/rankherd/${services}.grpc.pb.h)

add_custom_command(
  OUTPUT ${message_files} ${service_files}
  COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=${out} ${schemas}
  COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --grpc_out=${out}
          --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>
          ${CMAKE_CURRENT_SOURCE_DIR}/rankherd/${services}.proto
  DEPENDS ${schemas}
  COMMENT "Generating protobuf and gRPC code")

rankherd_library(proto SOURCES ${message_files} ${service_files}
                 USES protobuf::libprotobuf gRPC::grpc++)
target_include_directories(rankherd_proto SYSTEM PUBLIC $<BUILD_INTERFACE:${out}>)
target_compile_options(rankherd_proto PRIVATE -w)
# Generated files repeat their static names.
set_target_properties(rankherd_proto PROPERTIES UNITY_BUILD OFF)
