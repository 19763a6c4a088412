# What `cmake --install` writes. The tree may be moved; the libraries that it was built against, and
# its Python, must stay where they are.

include(CMakePackageConfigHelpers)

set(RANKHERD_PROGRAMS rankherd rankherd-conversation rankherd-doctor rankherd-grpo rankherd-ppo
                      rankherd-python rankherd-rescue rankherd-reward rankherd-serve rankherd-sft
                      rankherd-sweeper rankherd-worker)
install(TARGETS ${RANKHERD_PROGRAMS} RUNTIME DESTINATION bin)

# Programs find these relative to themselves, so a build folder has them too.
set(share ${PROJECT_BINARY_DIR}/share/rankherd)
file(CONFIGURE OUTPUT ${share}/interpreter CONTENT "${Python_EXECUTABLE}\n")
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/python ${share}/python SYMBOLIC)
install(FILES ${share}/interpreter DESTINATION share/rankherd)
install(DIRECTORY python DESTINATION share/rankherd FILES_MATCHING PATTERN *.py PATTERN __pycache__ EXCLUDE)
if(RANKHERD_SITE_PACKAGES)
  install(DIRECTORY python/rankherd DESTINATION ${RANKHERD_SITE_PACKAGES} PATTERN __pycache__ EXCLUDE)
endif()
install(FILES LICENSE README.md DESTINATION share/doc/rankherd)
install(DIRECTORY docs DESTINATION share/doc/rankherd)

install(DIRECTORY include/rankherd DESTINATION include)
install(DIRECTORY proto/rankherd/v1 ${PROJECT_BINARY_DIR}/proto/rankherd/v1 DESTINATION include/rankherd
        FILES_MATCHING PATTERN *.proto PATTERN *.pb.h)

set(RANKHERD_LIBRARIES api batch client commit common host job models proto runtime sharding storage
                       training)
list(TRANSFORM RANKHERD_LIBRARIES PREPEND rankherd_)
install(TARGETS ${RANKHERD_LIBRARIES} EXPORT core-targets ARCHIVE DESTINATION lib/rankherd)
install(TARGETS rankherd_collectives_api rankherd_collectives EXPORT collectives-targets
        ARCHIVE DESTINATION lib/rankherd)
install(EXPORT core-targets NAMESPACE rankherd:: DESTINATION lib/cmake/rankherd)
install(EXPORT collectives-targets NAMESPACE rankherd:: DESTINATION lib/cmake/rankherd)

configure_file(cmake/rankherdConfig.cmake.in package/rankherdConfig.cmake @ONLY)
# A program that is written for one release builds against every later one.
write_basic_package_version_file(package/rankherdConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/package/rankherdConfig.cmake
              ${PROJECT_BINARY_DIR}/package/rankherdConfigVersion.cmake cmake/LibTorch.cmake
        DESTINATION lib/cmake/rankherd)
