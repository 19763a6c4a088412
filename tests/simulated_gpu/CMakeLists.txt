# The simulated GPUs: three libraries in lib/simulated-gpu, which tests/with-simulated-gpus loads.

function(simulated_library target file)
  add_library(${target} SHARED ${ARGN})
  set_target_properties(${target} PROPERTIES PREFIX "" OUTPUT_NAME ${file} SUFFIX ""
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/simulated-gpu)
  target_link_libraries(${target} PRIVATE rankherd_settings)
endfunction()

# The agent's tests use NVML in both flavours.
simulated_library(simulated_nvml libnvidia-ml.so.1 nvml.cc)
if(NOT RANKHERD_CUDA)
  return()
endif()

# One library stands in for the CUDA runtime and driver, cuBLAS and NCCL. It has the driver's name,
# because that is the only one of them that a machine without a GPU lacks.
simulated_library(
  simulated_runtime libcuda.so.1 cublas.cc cuda_device.cc cuda_driver.cc cuda_memory.cc
  cuda_streams.cc launches.cc memory.cc nccl.cc nccl_communicator.cc nccl_links.cc own_kernels.cc
  process.cc stream.cc)
target_link_libraries(simulated_runtime PRIVATE rankherd_host_threads Threads::Threads ${CMAKE_DL_LIBS})
target_include_directories(simulated_runtime SYSTEM PRIVATE ${NCCL_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS})
target_link_options(simulated_runtime PRIVATE -static-libstdc++ -static-libgcc
                    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

simulated_library(simulated_operators libsimulated_operators.so attention_references.cc
                  operators.cc references.cc)
target_link_libraries(simulated_operators PRIVATE simulated_runtime rankherd::libtorch)

add_custom_target(simulated_gpus DEPENDS simulated_nvml simulated_operators)
