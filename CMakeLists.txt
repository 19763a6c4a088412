cmake_minimum_required(VERSION 3.27)
project(rankherd VERSION 0.1.0 LANGUAGES C CXX)

option(RANKHERD_CUDA "Build the CUDA and NCCL path" OFF)
set(RANKHERD_SANITIZE "" CACHE STRING "The argument of -fsanitize, if any")
set(RANKHERD_SITE_PACKAGES "" CACHE PATH "Where to install the Python package for import, if anywhere")
option(RANKHERD_TESTS "Define the targets `tests` and `benchmarks`" ON)

include(cmake/Settings.cmake)
include(cmake/Dependencies.cmake)
include(cmake/LibTorch.cmake)

# A folder uses only those above it, which tests/e2e/test_layering.py checks.
# Those up to training/ also go into the Python extension modules.
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_subdirectory(proto)
add_subdirectory(common)
add_subdirectory(runtime)
add_subdirectory(sharding)
add_subdirectory(batch)
add_subdirectory(models)
add_subdirectory(job)
add_subdirectory(storage)
add_subdirectory(results)

add_subdirectory(scheduler)
add_subdirectory(collectives)
add_subdirectory(agent)

add_subdirectory(training)
unset(CMAKE_POSITION_INDEPENDENT_CODE)

add_subdirectory(controller)
add_subdirectory(worker)
include(cmake/Library.cmake)

add_subdirectory(recipes/rl)
add_subdirectory(recipes/grpo)
add_subdirectory(recipes/ppo)
add_subdirectory(recipes/sft)

add_subdirectory(bindings)
add_subdirectory(cli)

include(cmake/Install.cmake)

if(RANKHERD_TESTS)
  add_subdirectory(tests EXCLUDE_FROM_ALL)
  add_subdirectory(bench EXCLUDE_FROM_ALL)
endif()
