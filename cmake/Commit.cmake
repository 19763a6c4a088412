# Writes OUTPUT, which defines SourceCommit(), unless it is up to date. Run with -P.
#
# The commit is that of the checkout at SOURCE, or else the variable RANKHERD_COMMIT.

set(commit "$ENV{RANKHERD_COMMIT}")
if(EXISTS ${SOURCE}/.git)
  execute_process(COMMAND git -C ${SOURCE} describe --always --abbrev=12 --exclude=* --dirty
                  OUTPUT_VARIABLE described OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(described)
    set(commit ${described})
  endif()
endif()
if(NOT commit MATCHES "^[0-9a-f]+(-dirty)?$")
  set(commit unknown)
endif()
file(CONFIGURE OUTPUT ${OUTPUT} CONTENT "namespace rankherd {
const char* SourceCommit() { return \"${commit}\"; }
}  // namespace rankherd
")
