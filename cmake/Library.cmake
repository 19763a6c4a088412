# The two targets that users' programs link, and ours that are written like theirs.

add_library(rankherd_api INTERFACE)
add_library(rankherd::rankherd ALIAS rankherd_api)
set_target_properties(rankherd_api PROPERTIES EXPORT_NAME rankherd)
target_compile_features(rankherd_api INTERFACE cxx_std_20)
target_include_directories(rankherd_api INTERFACE $<INSTALL_INTERFACE:include>)
target_link_options(rankherd_api INTERFACE ${RANKHERD_LINK_OPTIONS})
target_link_libraries(rankherd_api INTERFACE rankherd_training rankherd_host)

# Apart, since it brings LibTorch, which takes a process a second to load.
add_library(rankherd_collectives_api INTERFACE)
add_library(rankherd::collectives ALIAS rankherd_collectives_api)
set_target_properties(rankherd_collectives_api PROPERTIES EXPORT_NAME collectives)
target_link_libraries(rankherd_collectives_api INTERFACE rankherd_api rankherd_collectives)
