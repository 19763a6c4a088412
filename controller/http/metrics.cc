#include "controller/http/metrics.h"

#include <algorithm>
#include <ranges>
#include <vector>

#include "absl/strings/str_cat.h"
#include "controller/diagnosis/activity.h"
#include "prometheus/metric_family.h"
#include "prometheus/text_serializer.h"

namespace rankherd {
namespace {

using MetricLabels = std::vector<prometheus::ClientMetric::Label>;

class Gauges {
 public:
  void Set(const std::string& name, const char* help, MetricLabels labels, double value) {
    prometheus::MetricFamily& family = families_[name];
    family.name = "rankherd_" + name;
    family.help = help;
    family.type = prometheus::MetricType::Gauge;
    prometheus::ClientMetric& metric = family.metric.emplace_back();
    metric.label = std::move(labels);
    metric.gauge.value = value;
  }

  std::string Render() const {
    const auto families = std::views::values(families_);
    return prometheus::TextSerializer().Serialize({families.begin(), families.end()});
  }

 private:
  std::map<std::string, prometheus::MetricFamily> families_;
};

void AddNodeGauges(Gauges& gauges, const v1::NodeStatus& node, const DetailedMetrics& details) {
  const MetricLabels labels = {{"node", node.name()}};
  gauges.Set("node_up", "Whether the node's agent is connected.", labels,
             node.state() != "LOST" ? 1 : 0);
  gauges.Set("node_slots", "Slots that the node offers.", labels, node.slots());
  gauges.Set("node_free_slots", "Slots that no job holds.", labels, node.free_slots());
  gauges.Set("node_set_aside_slots", "Slots that cannot be used for now.", labels,
             node.set_aside_size());
  if (!node.has_load() || !details.nodes.contains(node.name())) return;
  const v1::NodeLoad& load = node.load();
  gauges.Set("node_cpu_utilization_ratio", "The busy share of the machine's cores.", labels,
             load.cpu_utilization());
  gauges.Set("node_memory_used_bytes", "Memory in use on the machine.", labels,
             load.memory_used_bytes());
  gauges.Set("node_memory_bytes", "The machine's memory.", labels, load.memory_bytes());
  const auto& gpus = details.nodes.at(node.name()).each_gpu();
  for (int index = 0; index < gpus.size(); ++index) {
    const v1::GpuLoad& gpu = gpus[index];
    const MetricLabels of_gpu = {labels.front(), {"gpu", absl::StrCat(index)}};
    gauges.Set("gpu_utilization_ratio", "The share of time in which a kernel ran.", of_gpu,
               gpu.utilization());
    gauges.Set("gpu_memory_used_bytes", "Memory in use on the GPU.", of_gpu,
               gpu.memory_used_bytes());
    gauges.Set("gpu_memory_bytes", "The GPU's memory.", of_gpu, gpu.memory_bytes());
  }
}

void AddJobGauges(Gauges& gauges, const v1::JobStatus& job, const DetailedMetrics::OfJob& figures) {
  // The labels are not named "job", because Prometheus adds its own "job" label to every series.
  const MetricLabels labels = {{"job_id", job.id()}, {"job_name", job.name()}};
  gauges.Set("job_slots", "Slots that a running job holds.", labels, job.slots());
  gauges.Set("job_finished_steps", "Steps that a running job has finished.", labels, job.step());
  gauges.Set("job_planned_steps", "Steps that a running job is to take.", labels,
             job.total_steps());
  gauges.Set("job_suspect_processes", "Processes that have stood still for 5 s.", labels,
             figures.suspect_processes);
  for (const auto& [curve, value] : figures.curves) {
    gauges.Set("job_curve", "The latest value of one of a running job's curves.",
               {labels[0], labels[1], {"curve", curve}}, value);
  }
}

}  // namespace

DetailedMetrics CollectDetailedMetrics(const ClusterState& state) {
  DetailedMetrics details;
  for (const auto& [name, node] : state.nodes) details.nodes[name] = node.load;
  for (const auto& [number, job] : state.jobs) {
    if (job.state != JobState::kRunning) continue;
    DetailedMetrics::OfJob& figures = details.running_jobs[job.id];
    figures.suspect_processes =
        static_cast<int>(std::ranges::count_if(std::views::values(job.processes), IsSuspect));
    for (const v1::Curve& curve : job.history.curves())
      figures.curves[curve.name()] = curve.latest();
  }
  return details;
}

std::string RenderMetrics(const v1::ClusterStatus& status, const DetailedMetrics& details) {
  Gauges gauges;
  gauges.Set("state_saved", "Whether the controller can save its state.", {},
             status.has_warning() ? 0 : 1);
  for (const char* state : {"READY", "SILENT", "DRAINING", "DRAINED", "LOST"}) {
    gauges.Set("nodes", "Nodes in each state.", {{"state", state}},
               std::ranges::count(status.nodes(), state, &v1::NodeStatus::state));
  }
  for (const char* state :
       {"PENDING", "RUNNING", "RECOVERING", "SUCCEEDED", "FAILED", "CANCELLED"}) {
    gauges.Set("jobs", "Jobs in each state, of those that the controller remembers.",
               {{"state", state}}, std::ranges::count(status.jobs(), state, &v1::JobStatus::state));
  }
  for (const v1::NodeStatus& node : status.nodes()) AddNodeGauges(gauges, node, details);
  std::map<std::string, int> failures;
  for (const v1::JobStatus& job : status.jobs()) {
    if (job.has_error()) ++failures[v1::Error::Kind_Name(job.error().kind())];
    if (details.running_jobs.contains(job.id()))
      AddJobGauges(gauges, job, details.running_jobs.at(job.id()));
  }
  for (const auto& [kind, count] : failures)
    gauges.Set("failed_jobs", "Failed jobs by their kind of error.", {{"kind", kind}}, count);
  return gauges.Render();
}

}  // namespace rankherd
