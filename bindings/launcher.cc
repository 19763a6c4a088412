// rankherd-python is the driver and the workers of a job whose `driver` is a Python function. It
// replaces itself by the job's interpreter, which runs python/job_host.py.
#include "common/os/process.h"
#include "runtime/agent_link.h"
#include "runtime/python_process.h"

int main() {
  using rankherd::AgentLink;
  const absl::Status failure = rankherd::PythonProcess::BecomeHost(
      "job_host.py", rankherd::GetEnv(rankherd::kJobInterpreterVariable).value_or(""));
  if (AgentLink* link = AgentLink::OpenAs(AgentLink::Part::kEither)) link->ReportFault(failure);
  return 2;
}
