rankherd_program(bench-diagnosis SOURCES diagnosis.cc USES rankherd_controller_core)
rankherd_program(bench-checks SOURCES checks.cc USES rankherd_collectives)
rankherd_program(bench-scale SOURCES scale.cc USES rankherd_commands rankherd_simulated_node)
rankherd_program(bench-generate SOURCES generate.cc kernel_profile.cc kernel_times.cc
                 USES rankherd_model_actors)
rankherd_program(bench-echo SOURCES echo.cc USES rankherd_commands)
rankherd_program(bench-echo-worker SOURCES echo_worker.cc USES rankherd_host)
add_custom_target(benchmarks DEPENDS bench-diagnosis bench-checks bench-scale bench-generate
                                     bench-echo bench-echo-worker)
