rankherd_program(bench-diagnosis SOURCES diagnosis.cc USES rankherd_controller_core)
rankherd_program(bench-checks SOURCES checks.cc USES rankherd_collectives)
rankherd_program(bench-scale SOURCES scale.cc USES rankherd_commands rankherd_simulated_node)
add_custom_target(benchmarks DEPENDS bench-diagnosis bench-checks bench-scale)
