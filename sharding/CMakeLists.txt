rankherd_library(sharding SOURCES mesh.cc pipeline.cc slice.cc USES rankherd_common)
