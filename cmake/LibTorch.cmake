# Defines rankherd::libtorch, from conda's LibTorch or from a pip-installed PyTorch, and beside it
# rankherd::ucc and, for CUDA, rankherd::nccl. The installed package includes this file too.
#
# Torch's own CMake package is not used: it probes the GPU, and enables the CUDA language for every
# program that links LibTorch.

set(RANKHERD_TORCH_DIR "" CACHE PATH "The `torch` folder of a pip-installed PyTorch, if one is used")

find_path(TORCH_INCLUDE_DIR ATen/ATen.h HINTS ${RANKHERD_TORCH_DIR}/include REQUIRED)
add_library(rankherd::libtorch INTERFACE IMPORTED)
target_include_directories(rankherd::libtorch INTERFACE ${TORCH_INCLUDE_DIR})

set(torch_libraries c10 torch_cpu)
if(RANKHERD_CUDA)
  list(APPEND torch_libraries c10_cuda torch_cuda)
endif()
foreach(name IN LISTS torch_libraries)
  find_library(TORCH_LIBRARY_${name} ${name} HINTS ${RANKHERD_TORCH_DIR}/lib REQUIRED)
  # Kernels register themselves on load, so the library must stay even if no symbol is used.
  target_link_libraries(rankherd::libtorch INTERFACE "$<LINK_LIBRARY:always,${TORCH_LIBRARY_${name}}>")
endforeach()
set(CMAKE_LINK_LIBRARY_USING_always
    "LINKER:--push-state,--no-as-needed" "<LINK_ITEM>" "LINKER:--pop-state")
set(CMAKE_LINK_LIBRARY_USING_always_SUPPORTED TRUE)

if(NOT RANKHERD_TORCH_DIR)
  # conda's build logs through glog, whose headers it includes.
  target_link_libraries(rankherd::libtorch INTERFACE glog::glog)
endif()

find_path(UCC_INCLUDE_DIR ucc/api/ucc.h REQUIRED)
find_library(UCC_LIBRARY ucc REQUIRED)
add_library(rankherd::ucc INTERFACE IMPORTED)
target_include_directories(rankherd::ucc INTERFACE ${UCC_INCLUDE_DIR})
target_link_libraries(rankherd::ucc INTERFACE ${UCC_LIBRARY})

if(RANKHERD_CUDA)
  # pip keeps the NCCL that PyTorch loads beside it; two copies in one process would clash.
  set(pip_nccl ${RANKHERD_TORCH_DIR}/../nvidia/nccl)
  find_package(CUDAToolkit REQUIRED)
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${pip_nccl}/include REQUIRED)
  find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2 NAMES_PER_DIR HINTS ${pip_nccl}/lib REQUIRED)
  add_library(rankherd::nccl INTERFACE IMPORTED)
  target_include_directories(rankherd::nccl INTERFACE ${NCCL_INCLUDE_DIR})
  target_link_libraries(rankherd::nccl INTERFACE ${NCCL_LIBRARY})
  target_link_libraries(rankherd::libtorch INTERFACE CUDA::cudart)
endif()
