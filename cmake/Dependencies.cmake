# Everything but LibTorch. It all comes from one prefix: a conda environment, or a GPU bundle.

find_package(Threads REQUIRED)
find_package(absl CONFIG REQUIRED)
find_package(Protobuf CONFIG REQUIRED)
find_package(gRPC CONFIG REQUIRED)
find_package(re2 CONFIG REQUIRED)
find_package(yaml-cpp CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(CLI11 CONFIG REQUIRED)
find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)

# Used without TLS or compression, which its CMake package would demand.
find_path(HTTPLIB_INCLUDE_DIR httplib.h REQUIRED)
add_library(httplib INTERFACE IMPORTED)
target_include_directories(httplib INTERFACE ${HTTPLIB_INCLUDE_DIR})

find_path(UCC_INCLUDE_DIR ucc/api/ucc.h REQUIRED)
find_library(UCC_LIBRARY ucc REQUIRED)
add_library(ucc INTERFACE IMPORTED)
target_include_directories(ucc INTERFACE ${UCC_INCLUDE_DIR})
target_link_libraries(ucc INTERFACE ${UCC_LIBRARY})
