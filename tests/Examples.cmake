# Installs the build, moves the tree, and builds each example against it as a project of its own.

set(examples ring rejection_sampling)
set(installed ${PROJECT_BINARY_DIR}/installed)
file(GLOB_RECURSE inputs CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/python/*.py
     ${PROJECT_SOURCE_DIR}/include/*.h ${PROJECT_SOURCE_DIR}/cmake/*)
list(REMOVE_ITEM RANKHERD_LIBRARIES rankherd_api)
add_custom_command(
  OUTPUT ${installed}/bin/rankherd
  COMMAND ${CMAKE_COMMAND} -E rm -rf ${installed} ${installed}-elsewhere
  COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --prefix ${installed}-elsewhere >install.log
  COMMAND ${CMAKE_COMMAND} -E rename ${installed}-elsewhere ${installed}
  COMMAND ${CMAKE_COMMAND} -E touch ${installed}/bin/rankherd
  DEPENDS ${RANKHERD_PROGRAMS} ${RANKHERD_LIBRARIES} rankherd_collectives _core _collectives ${inputs})

foreach(name IN LISTS examples)
  set(source ${PROJECT_SOURCE_DIR}/examples/${name})
  set(build ${PROJECT_BINARY_DIR}/examples/${name})
  add_custom_command(
    OUTPUT ${build}/${name}
    COMMAND ${CMAKE_COMMAND} -S ${source} -B ${build} --fresh --log-level=WARNING -G ${CMAKE_GENERATOR}
            -DCMAKE_PREFIX_PATH=${installed} -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}
            -DCMAKE_CXX_COMPILER_LAUNCHER=${CMAKE_CXX_COMPILER_LAUNCHER}
    COMMAND ${CMAKE_COMMAND} --build ${build} --clean-first
    DEPENDS ${installed}/bin/rankherd ${source}/CMakeLists.txt ${source}/${name}.cc
    VERBATIM)
  list(APPEND programs ${build}/${name})
endforeach()
add_custom_target(examples DEPENDS ${programs})
add_dependencies(tests examples)

# For clang-tidy, which reads what this build has compiled.
foreach(name IN LISTS examples)
  add_library(linted_${name} OBJECT ${PROJECT_SOURCE_DIR}/examples/${name}/${name}.cc)
  target_link_libraries(linted_${name} PRIVATE rankherd_settings rankherd::rankherd)
  list(APPEND linted linted_${name})
endforeach()
add_custom_target(linted_examples DEPENDS ${linted})
