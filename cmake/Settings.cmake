# Compiler settings, and the functions that every folder defines its targets with.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# Nearly all compile time goes to the headers of LibTorch, gRPC and protobuf, so a target's files are
# compiled together. Names in unnamed namespaces must therefore be unique within a target.
option(CMAKE_UNITY_BUILD "Compile a target's files together" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
# Relative paths let ccache serve one clone from another's builds.
set(CMAKE_UNITY_BUILD_RELOCATABLE ON)

add_library(rankherd_settings INTERFACE)
target_include_directories(rankherd_settings INTERFACE ${PROJECT_SOURCE_DIR}
                                                       ${PROJECT_SOURCE_DIR}/include)
target_compile_options(rankherd_settings INTERFACE -Wall -Wextra -fno-semantic-interposition
                                                   $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
target_compile_definitions(rankherd_settings INTERFACE RANKHERD_WITH_CUDA=$<BOOL:${RANKHERD_CUDA}>)
# Most programs need few of the libraries that gRPC and Abseil list, and start faster without them.
set(RANKHERD_LINK_OPTIONS LINKER:--as-needed LINKER:--allow-shlib-undefined)
target_link_options(rankherd_settings INTERFACE ${RANKHERD_LINK_OPTIONS})

# A program is linked once, for its build folder and for wherever it is installed.
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
list(TRANSFORM CMAKE_PREFIX_PATH APPEND /lib OUTPUT_VARIABLE CMAKE_INSTALL_RPATH)

if(RANKHERD_SANITIZE)
  add_compile_options(-fsanitize=${RANKHERD_SANITIZE} -include ${CMAKE_CURRENT_LIST_DIR}/hide_sanitizer.h
                      -Wno-tsan)
  # With these three, g++ cannot compile Abseil's hash maps. A null pointer still faults.
  add_compile_options(-fno-sanitize=null,nonnull-attribute,returns-nonnull-attribute)
  add_link_options(-fsanitize=${RANKHERD_SANITIZE})
endif()

# rankherd_library(name SOURCES ... USES ...) defines the static library rankherd_<name>. With
# UNITS n it is compiled as n translation units, which keeps the rebuild after an edit short.
function(rankherd_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "UNITS" "SOURCES;USES")
  add_library(rankherd_${name} STATIC ${arg_SOURCES})
  target_link_libraries(rankherd_${name} PUBLIC $<BUILD_INTERFACE:rankherd_settings> ${arg_USES})
  set_target_properties(rankherd_${name} PROPERTIES EXPORT_NAME internal_${name})
  if(arg_UNITS)
    list(LENGTH arg_SOURCES count)
    math(EXPR batch "(${count} + ${arg_UNITS} - 1) / ${arg_UNITS}")
    set_target_properties(rankherd_${name} PROPERTIES UNITY_BUILD_BATCH_SIZE ${batch})
  endif()
endfunction()

# rankherd_program(name SOURCES ... USES ...) defines the executable bin/<name>.
function(rankherd_program name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;USES")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE rankherd_settings ${arg_USES})
endfunction()

# rankherd_embed(target name FILE...) lets the target include `name`; Embed.cmake says what is in it.
function(rankherd_embed target name)
  set(script ${PROJECT_SOURCE_DIR}/cmake/Embed.cmake)
  add_custom_command(
    OUTPUT ${name}
    COMMAND ${CMAKE_COMMAND} "-DFILES=${ARGN}" -DOUTPUT=${name} -P ${script}
    DEPENDS ${ARGN} ${script}
    VERBATIM)
  target_sources(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${name})
  target_include_directories(${target} SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
endfunction()
