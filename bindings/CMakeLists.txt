rankherd_program(rankherd-python SOURCES launcher.cc USES rankherd_runtime)

# rankherd_module(name SOURCE...) defines an extension module of the Python package. It uses the
# stable ABI, so any Python from 3.12 on can load it.
function(rankherd_module name)
  nanobind_add_module(${name} STABLE_ABI NB_STATIC NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS PROTECT_STACK
                      NB_DOMAIN rankherd ${ARGN})
  target_link_libraries(${name} PRIVATE rankherd_settings)
  set_target_properties(${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY
                                           ${PROJECT_BINARY_DIR}/lib/rankherd/python)
  # The linter checks every unit that has a compile command, and nanobind is not our code.
  set_target_properties(nanobind-static-abi3 PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  install(TARGETS ${name} LIBRARY DESTINATION lib/rankherd/python)
endfunction()

rankherd_module(_core conversions.cc driver.cc futures.cc module.cc segments.cc training.cc
                unread_calls.cc worker.cc)
target_link_libraries(_core PRIVATE rankherd::rankherd)
target_link_options(_core PRIVATE LINKER:-soname,$<TARGET_FILE_NAME:_core>)

# This module is apart because it brings LibTorch. A process must have only one copy of the runtime,
# so it takes only the code of collectives/ from the static libraries, and the rest from _core.
rankherd_module(_collectives collectives.cc)
add_dependencies(_collectives _core rankherd_collectives)
target_link_libraries(
  _collectives PRIVATE $<COMPILE_ONLY:rankherd_collectives> $<TARGET_FILE:rankherd_collectives>
                       -Wl,$<TARGET_FILE:_core> rankherd::libtorch rankherd::ucc protobuf::libprotobuf
                       absl::statusor absl::synchronization $<TARGET_NAME_IF_EXISTS:rankherd::nccl>)
set_property(TARGET _collectives APPEND PROPERTY INSTALL_RPATH $ORIGIN)

file(STRINGS ${TORCH_INCLUDE_DIR}/torch/headeronly/version.h torch_version
     REGEX "define TORCH_VERSION_(MAJOR|MINOR) ")
string(REGEX MATCHALL "[0-9]+" torch_version "${torch_version}")
list(JOIN torch_version . torch_version)
target_compile_definitions(_core PRIVATE RANKHERD_TORCH_VERSION="${torch_version}")
