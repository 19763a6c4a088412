// Gives values to LibTorch's CUDA operators. The simulated runtime loads this library when LibTorch
// first asks for a device.
//
// Each CUDA kernel in the dispatcher is wrapped. The real one runs first, with its checks, its
// allocations and its launches. If it launched anything, the operator is then computed on the host,
// in its stream, on the bytes behind the device's addresses. The stream holds no reference to a
// device tensor, so the caching allocator reuses memory just as it does on a GPU.
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/InferenceMode.h>

#include <map>

#include "tests/simulated_gpu/launches.h"
#include "tests/simulated_gpu/memory.h"
#include "tests/simulated_gpu/process.h"
#include "tests/simulated_gpu/references.h"

namespace rankherd::simulated_gpu {
namespace {

using torch::jit::Stack;

// Turns the values of one call into what the host computes with.
class HostViews {
 public:
  Stack OfAll(c10::ArrayRef<c10::IValue> values) {
    Stack views;
    for (const c10::IValue& value : values) views.push_back(Of(value));
    return views;
  }

  // Whether any device tensor so far is too large to be given values.
  bool skipped() const { return skipped_; }

 private:
  c10::IValue Of(const c10::IValue& value) {
    if (value.isTensor()) return Of(value.toTensor());
    if (value.isDevice()) return at::Device(at::kCPU);
    if (value.isGenerator()) return {};  // The CPU's default generator takes its place.
    if (!value.isList()) return value;
    c10::impl::GenericList list(value.toList().elementType());
    for (const c10::IValue& item : value.toListRef()) list.push_back(Of(item));
    return list;
  }

  at::Tensor Of(const at::Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    const bool is_number = tensor.unsafeGetTensorImpl()->is_wrapped_number();
    // A kernel gets a host scalar by value, so the caller may change it afterwards.
    if (!tensor.is_cuda()) return is_number ? tensor : tensor.clone();
    at::Tensor& view = views_[tensor.unsafeGetTensorImpl()];
    if (view.defined()) return view;
    skipped_ |= SkipsValuesOf(tensor.nbytes());
    const size_t extent =
        at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.element_size());
    if (extent > 0 && tensor.storage().data() == nullptr)
      Violation("a kernel was given a tensor whose memory has been freed");
    view = at::from_blob(extent == 0 ? nullptr : BackingOf(tensor.const_data_ptr(), extent),
                         tensor.sizes(), tensor.strides(), tensor.scalar_type());
    if (is_number) view.unsafeGetTensorImpl()->set_wrapped_number(true);
    return view;
  }

  std::map<const c10::TensorImpl*, at::Tensor> views_;
  bool skipped_ = false;
};

// Calls `visit` with each tensor of a result, and the value that was computed for it.
template <class Visit>
void ForEachTensor(c10::ArrayRef<c10::IValue> results, c10::ArrayRef<c10::IValue> values,
                   Visit visit) {
  for (size_t i = 0; i < std::min(results.size(), values.size()); ++i) {
    if (results[i].isList()) ForEachTensor(results[i].toListRef(), values[i].toListRef(), visit);
    if (results[i].isTensor() && results[i].toTensor().defined() && values[i].toTensor().defined())
      visit(results[i].toTensor(), values[i].toTensor());
  }
}

void Store(const Stack& results, const Stack& values) {
  ForEachTensor(results, values, [](const at::Tensor& result, const at::Tensor& value) {
    if (!result.is_same(value)) result.copy_(value.reshape(result.sizes()));
  });
}

// Small results of a skipped operator get values that keep what follows finite and in range.
void StorePlaceholders(const Stack& results) {
  ForEachTensor(results, results, [](const at::Tensor& result, const at::Tensor& /*same*/) {
    if (!SkipsValuesOf(result.nbytes())) result.fill_(result.is_floating_point() ? 1 : 0);
  });
}

// Where the CPU's kernel refuses its values, such as an index out of range, CUDA's would assert.
void RunAsKernel(const c10::OperatorHandle& op, const Task& compute) {
  const c10::InferenceMode no_autograd;
  try {
    compute();
  } catch (const c10::NotImplementedError& error) {
    Violation(op.schema().name() + " needs a reference: " + error.what_without_backtrace());
  } catch (const c10::Error& error) {
    BreakContext(op.schema().name() + ": " + error.what_without_backtrace());
  }
}

class MirroredKernel final : public c10::OperatorKernel {
 public:
  explicit MirroredKernel(c10::SafeKernelFunction real) : real_(std::move(real)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) const {
    if (OperatorScope::Launching() != nullptr) return real_.callBoxed(op, keys, stack);
    const Stack arguments = torch::jit::last(*stack, op.schema().arguments().size()).vec();
    Stream* stream = nullptr;
    bool has_read_back = false;
    {
      const OperatorScope scope;
      real_.callBoxed(op, keys, stack);
      stream = scope.stream();
      has_read_back = scope.has_read_back();
    }
    if (stream == nullptr) return;

    const size_t count = op.schema().returns().size();
    HostViews views;
    HostCall call = {op, views.OfAll(arguments)};
    if (has_read_back && !views.skipped()) {
      stream->Record().Await();
      return RunAsKernel(op, [&] { CorrectResults(call, {stack->end() - count, count}); });
    }
    Stack results = views.OfAll(torch::jit::last(*stack, count));
    SubmitKernel(*stream,
                 [call = std::move(call), results = std::move(results), skipped = views.skipped()] {
                   RunAsKernel(call.op, [&] {
                     skipped ? StorePlaceholders(results) : Store(results, ComputeOnHost(call));
                   });
                 });
  }

 private:
  // An operator such as nonzero or equal has made its results' sizes, or the results themselves,
  // from the zeros that it read back. The device is idle by now.
  static void CorrectResults(const HostCall& call, std::span<c10::IValue> results) {
    const Stack values = ComputeOnHost(call);
    for (size_t i = 0; i < values.size(); ++i) {
      if (results[i].isTensor()) {
        results[i].toTensor().resize_(values[i].toTensor().sizes());
      } else {
        results[i] = values[i];
      }
    }
    Store(HostViews().OfAll(c10::ArrayRef(results.data(), results.size())), values);
  }

  const c10::SafeKernelFunction real_;
};

bool LaunchesKernels(const c10::OperatorHandle& op) {
  // copy_ has one kernel for all devices, which goes to CUDA's code without the dispatcher.
  if (op.operator_name() == c10::OperatorName("aten::copy_", "")) return true;
  return op.hasSchema() && op.hasKernelForDispatchKey(c10::DispatchKey::CUDA);
}

[[gnu::constructor]] void MirrorAllOperators() {
  struct IgnoreWarnings final : c10::WarningHandler {
    void process(const c10::Warning& /*warning*/) override {}
  } overriding_is_meant;
  const c10::WarningUtils::WarningHandlerGuard guard(&overriding_is_meant);
  // cuDNN does not start on the simulated driver, and transformers would use its attention.
  at::globalContext().setSDPUseCuDNN(false);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  auto& registrations = *new std::vector<c10::RegistrationHandleRAII>;
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findOp(name);
    if (!op || !LaunchesKernels(*op)) continue;
    auto kernel = std::make_unique<MirroredKernel>(
        op->getComputedKernelForDispatchKey(c10::DispatchKey::CUDA));
    registrations.push_back(dispatcher.registerImpl(
        name, c10::DispatchKey::CUDA, c10::KernelFunction::makeFromBoxedFunctor(std::move(kernel)),
        /*cpp_signature=*/std::nullopt, /*inferred_function_schema=*/nullptr, "simulated GPU"));
  }
}

}  // namespace
}  // namespace rankherd::simulated_gpu
