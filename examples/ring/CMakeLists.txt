cmake_minimum_required(VERSION 3.25)
project(ring LANGUAGES CXX)

find_package(rankherd REQUIRED COMPONENTS collectives)

add_executable(ring ring.cc)
target_link_libraries(ring PRIVATE rankherd::collectives)
