rankherd_library(
  runtime
  SOURCES agent_link.cc drill.cc exception.cc init.cc python_process.cc python_stack.cc stack.cc
          trace.cc vitals.cc vitals_page.cc
  USES rankherd_common absl::symbolize ${CMAKE_DL_LIBS})

rankherd_library(
  client
  SOURCES client/connected_gang.cc client/driver.cc client/ready_queue.cc client/reply_set.cc
          client/worker_stream.cc
  USES rankherd_runtime)

rankherd_library(
  host
  SOURCES host/actor_host.cc host/deferred_calls.cc host/program.cc host/worker.cc
  USES rankherd_client)
