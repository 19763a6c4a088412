cmake_minimum_required(VERSION 3.25)
project(rejection_sampling LANGUAGES CXX)

find_package(rankherd REQUIRED)

add_executable(rejection_sampling rejection_sampling.cc)
target_link_libraries(rejection_sampling PRIVATE rankherd::rankherd)
