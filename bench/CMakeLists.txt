rankherd_program(bench-diagnosis SOURCES diagnosis.cc USES rankherd_controller_core)
rankherd_program(bench-checks SOURCES checks.cc USES rankherd_collectives)
add_custom_target(benchmarks DEPENDS bench-diagnosis bench-checks)
