set(schemas
    stored/checkpoint stored/controller stored/run stored/tensorboard v1/error v1/job v1/job_detail
    v1/progress v1/status wire/actor wire/agent wire/batch wire/calls wire/control
    wire/conversation wire/doctor wire/kept_samples wire/model wire/parallel wire/reward wire/rollout
    wire/run_request wire/services wire/snapshot wire/trained_model wire/vitals)
set(out ${CMAKE_CURRENT_BINARY_DIR})
set(staging ${out}/staging)

set(services rankherd/wire/services)
set(generated ${out}/${services}.grpc.pb.cc ${out}/${services}.grpc.pb.h)
foreach(name IN LISTS schemas)
  list(APPEND sources ${CMAKE_CURRENT_SOURCE_DIR}/rankherd/${name}.proto)
  list(APPEND generated ${out}/rankherd/${name}.pb.cc ${out}/rankherd/${name}.pb.h)
endforeach()

# protoc rewrites all of its files. Only those that differ are copied, so that a change to one schema
# rebuilds only the code that includes it.
add_custom_command(
  OUTPUT ${generated}
  COMMAND ${CMAKE_COMMAND} -E make_directory ${staging}
  COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=${staging} ${sources}
  COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --grpc_out=${staging}
          --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>
          ${CMAKE_CURRENT_SOURCE_DIR}/${services}.proto
  COMMAND ${CMAKE_COMMAND} -E copy_directory_if_different ${staging} ${out}
  DEPENDS ${sources}
  COMMENT "Generating protobuf and gRPC code")

rankherd_library(proto SOURCES ${generated} USES protobuf::libprotobuf gRPC::grpc++)
target_include_directories(rankherd_proto SYSTEM PUBLIC $<BUILD_INTERFACE:${out}>)
target_compile_options(rankherd_proto PRIVATE -w)

# Half of a generated file's compile time goes to protobuf's headers, so the files are compiled in
# groups. The job's keys have a group of their own, because they change most often.
set(job_schemas v1/job wire/run_request)
set(cluster_schemas stored/controller v1/error v1/job_detail v1/progress v1/status wire/agent
                    wire/calls wire/control wire/parallel wire/services wire/vitals)
foreach(name IN LISTS schemas)
  set(group training)
  if(name IN_LIST job_schemas)
    set(group job)
  elseif(name IN_LIST cluster_schemas)
    set(group cluster)
  endif()
  set_source_files_properties(${out}/rankherd/${name}.pb.cc PROPERTIES UNITY_GROUP ${group})
endforeach()
# Every generated file defines these static names, so each file of a group gets its own.
set(renames "#define JOINED(a, b) a##b\n#define UNIQUE(name, file) JOINED(name, file)\n")
foreach(name schemas file_default_instances file_message_globals _static_init2_)
  string(APPEND renames "#define ${name} UNIQUE(${name}_, GENERATED_FILE)\n")
endforeach()
set_target_properties(
  rankherd_proto PROPERTIES UNITY_BUILD_MODE GROUP UNITY_BUILD_UNIQUE_ID GENERATED_FILE
                            UNITY_BUILD_CODE_BEFORE_INCLUDE "${renames}")
