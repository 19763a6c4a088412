rankherd_program(rankherd-sft SOURCES main.cc USES rankherd::rankherd)
