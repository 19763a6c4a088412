#include "bindings/training.h"

#include "bindings/futures.h"
#include "bindings/records.h"

namespace rankherd {
namespace {

template <class Call>
auto Released(const Call& call) {
  const nb::gil_scoped_release release;
  return call();
}

// Runs `call`, which returns a StatusOr, without the GIL, and converts its value.
template <class Call>
nb::object ValueFrom(const Call& call) {
  return ToPython(ValueOrThrow(Released(call)));
}

// Runs `call`, which returns a Future, without the GIL.
template <class Call>
BoundFuture FutureFrom(const Call& call) {
  const auto future = Released(call);
  return {internal::FutureParts::SharedOf(future), [future] {
            RequireMainThread();
            return ValueFrom([&] { return future.Get(); });
          }};
}

template <class T>
std::optional<Borrowed<T>> BorrowIfAny(T* object) {
  return object == nullptr ? std::nullopt : std::optional(Borrowed<T>{object});
}

// Adjacent sequences whose `prefix` is the same Python object share it.
std::vector<Sequence> SequencesFrom(const nb::list& objects) {
  std::vector<Sequence> sequences;
  nb::object last;
  SharedPrefix prefix;
  for (const nb::handle object : objects) {
    const nb::object own = object.attr("prefix");
    if (!own.is(last)) prefix = std::make_shared<const Prefix>(FromPython<Prefix>(own));
    last = own;
    sequences.emplace_back(FromPython<Sequence>(object)).prefix = prefix;
  }
  return sequences;
}

template <class Model>
BoundFuture LogProbsOf(const Borrowed<Model>& model, const nb::list& objects, double temperature) {
  const std::vector<Sequence> sequences = SequencesFrom(objects);
  return FutureFrom([&] { return model->LogProbs(sequences, temperature); });
}

// Binds what the policy and the critic have in common. `Settings` is the last argument of
// Backward().
template <class Model, class Settings>
nb::class_<Borrowed<Model>> BindTrained(nb::module_& module, const char* name) {
  using Self = const Borrowed<Model>&;
  return nb::class_<Borrowed<Model>>(module, name)
      .def("version", [](Self self) { return self->version(); })
      .def("scheduled_lr", [](Self self) { return self->scheduled_lr(); })
      .def("backward",
           [](Self self, const nb::list& objects, nb::handle given, bool accumulate) {
             const std::vector<Sequence> sequences = SequencesFrom(objects);
             const auto settings = FromPython<Settings>(given, "value_clip");
             return FutureFrom([&] {
               return accumulate ? self->Accumulate(sequences, settings)
                                 : self->Backward(sequences, settings);
             });
           })
      .def(
          "update",
          [](Self self, std::optional<double> lr, double scale) {
            return ValueFrom([&] { return self->Update(lr, scale); });
          },
          nb::arg().none(), nb::arg());
}

void BindModels(nb::module_& module) {
  BindTrained<Policy, Loss>(module, "Policy")
      .def("logprobs", LogProbsOf<Policy>)
      .def(
          "export",
          [](const Borrowed<Policy>& self, const std::string& folder) {
            ThrowIfError(self->Export(folder));
          },
          WithoutGil());
  BindTrained<Critic, double>(module, "Critic")
      .def("values", [](const Borrowed<Critic>& self, const nb::list& objects) {
        const std::vector<Sequence> sequences = SequencesFrom(objects);
        return FutureFrom([&] { return self->Values(sequences); });
      });
  nb::class_<Borrowed<Reference>>(module, "Frozen").def("logprobs", LogProbsOf<Reference>);

  using Self = const Borrowed<Rollout>&;
  nb::class_<Borrowed<Rollout>>(module, "Rollout")
      .def("job_sampling", [](Self self) { return ToPython(self->job_sampling()); })
      .def(
          "sync",
          [](Self self, bool in_flight) {
            ThrowIfError(in_flight ? self->SyncInFlight() : self->Sync());
          },
          WithoutGil())
      .def("generate",
           [](Self self, nb::handle objects, nb::handle settings) {
             const auto prompts = FromPython<std::vector<Prompt>>(objects);
             const auto sampling = FromPython<Sampling>(settings);
             return FutureFrom([&] { return self->Generate(prompts, sampling); });
           })
      .def("run_episodes",
           [](Self self, nb::handle objects, nb::handle settings) {
             const auto prompts = FromPython<std::vector<Prompt>>(objects);
             const auto sampling = FromPython<Sampling>(settings);
             return FutureFrom([&] { return self->RunEpisodes(prompts, sampling); });
           })
      .def("submit", [](Self self, nb::handle object, nb::handle settings) {
        const auto prompt = FromPython<Prompt>(object);
        const auto sampling = FromPython<Sampling>(settings);
        return FutureFrom([&] { return self->Submit(prompt, sampling); });
      });
  nb::class_<Borrowed<Rewards>>(module, "Rewards")
      .def("score", [](const Borrowed<Rewards>& self, nb::handle asked, nb::handle answered) {
        const auto prompts = FromPython<std::vector<Prompt>>(asked);
        const auto completions = FromPython<std::vector<Completion>>(answered);
        return FutureFrom([&] { return self->Score(prompts, completions); });
      });
}

void BindDataset(nb::module_& module) {
  using Self = const Borrowed<Dataset>&;
  static constexpr auto kSplit = [](bool validation) {
    return validation ? Dataset::Split::kValidation : Dataset::Split::kTrain;
  };
  nb::class_<Borrowed<Dataset>>(module, "Dataset")
      .def("size", [](Self self, bool validation) { return self->size(kSplit(validation)); })
      .def("read",
           [](Self self, bool validation, int first, int count) {
             return ValueFrom([&] { return self->Read(kSplit(validation), first, count); });
           })
      .def("draw",
           [](Self self, int count) { return ValueFrom([&] { return self->Draw(count); }); })
      .def("stop_tokens", [](Self self) { return self->stop_tokens(); })
      .def(
          "encode",
          [](Self self, const std::vector<std::string>& texts) {
            return ValueOrThrow(self->Encode(texts));
          },
          WithoutGil())
      .def(
          "decode",
          [](Self self, const std::vector<std::vector<int32_t>>& sequences) {
            return ValueOrThrow(self->Decode({sequences.begin(), sequences.end()}));
          },
          WithoutGil());
}

// Calls `function`, which takes a step's number and returns a JSON object, and stores the state in
// that object. The state stays text, which keeps the order of its keys and its numbers exact.
absl::StatusOr<Metrics> JsonFrom(Training& training, nb::handle function, int step) {
  std::string text;
  RH_TRY(InPython([&] { text = nb::cast<std::string>(function(step)); }));
  Metrics found = Metrics::parse(text);
  training.state() = {{"python", found["state"]}};
  return found;
}

absl::StatusOr<Metrics> RunPythonValidation(Training& training, nb::handle function, int step) {
  RH_ASSIGN(Metrics found, JsonFrom(training, function, step));
  RH_TRY(training.LogValidation(found["samples"]));
  return found["metrics"];
}

absl::StatusOr<StepResult> RunPythonStep(Training& training, nb::handle function, int step) {
  RH_ASSIGN(Metrics found, JsonFrom(training, function, step));
  StepResult result = {.metrics = found["metrics"],
                       .tokens = found["tokens"],
                       .samples = found["samples"],
                       .no_update = found["no_update"],
                       .few_samples = found["few_samples"]};
  for (const Metrics& shown : found["shown"]) {
    v1::StepReport::Sample& sample = *result.report.add_samples();
    sample.set_prompt(shown["prompt"].get<std::string>());
    sample.set_response(shown["response"].get<std::string>());
    if (shown["reward"].is_number()) sample.set_reward(shown["reward"]);
  }
  return result;
}

}  // namespace

void BindTraining(nb::module_& module) {
  BindModels(module);
  BindDataset(module);
  using Self = const BoundTraining&;
  nb::class_<BoundTraining>(module, "Training")
      .def("data", [](Self self) { return BorrowIfAny(&self->data()); })
      .def("policy", [](Self self) { return BorrowIfAny(&self->policy()); })
      .def("rollout", [](Self self) { return BorrowIfAny(&self->rollout()); })
      .def("rewards", [](Self self) { return BorrowIfAny(&self->rewards()); })
      .def("critic", [](Self self) { return BorrowIfAny(self->critic()); })
      .def("reference", [](Self self) { return BorrowIfAny(self->reference()); })
      .def("frozen",
           [](Self self, std::string_view name) { return BorrowIfAny(self->frozen(name)); })
      .def("total_steps", [](Self self) { return self->total_steps(); })
      .def("state", [](Self self) { return self->state().dump(); })
      .def(
          "enter_phase",
          [](Self self, std::string_view name, std::string_view timing) {
            ThrowIfError(self->EnterPhase(name, timing));
          },
          WithoutGil())
      .def(
          "run",
          [](Self self, nb::handle step, nb::handle validate) {
            Algorithm algorithm = {
                .step = [&](int number) { return RunPythonStep(*self.object, step, number); }};
            if (!validate.is_none())
              algorithm.validate = [&](int number) {
                return RunPythonValidation(*self.object, validate, number);
              };
            ThrowIfError(Released([&] { return self->Run(algorithm); }));
          },
          nb::arg(), nb::arg().none());
}

}  // namespace rankherd
