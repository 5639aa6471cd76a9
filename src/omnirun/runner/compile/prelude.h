// Comes before the C++ that AOTInductor generates for a function, in the place of AOTInductor's own runtime.
//
// That runtime manages a model's weights and pools of its instances, and compiling it takes ten seconds for each
// function. Here weights are arguments and a call has no state, so the few declarations below are all that is needed.

#include <c10/util/generic_math.h>
#include <dlfcn.h>
#include <torch/csrc/inductor/aoti_runtime/scalar_to_tensor.h>
#include <torch/csrc/inductor/aoti_runtime/utils.h>
#include <torch/csrc/inductor/cpp_prefix.h>
#include <torch/csrc/inductor/cpp_wrapper/device_internal/cpu.h>
#include <torch/csrc/stable/library.h>

#include <array>
#include <sstream>
#include <vector>

using namespace torch::aot_inductor;

struct AOTInductorModel {
  int32_t device_idx_ = -1;
  // The generated code. It takes ownership of the inputs' handles, and gives away that of the outputs'.
  void run_impl(AtenTensorHandle* inputs, AtenTensorHandle* outputs, void* stream, AOTIProxyExecutorHandle executor);
};
using DeviceStreamType = void*;

// The library of the C++ kernels, or null. aot.py sets it. To make their symbols global would expose torch's too.
extern "C" {
[[gnu::visibility("default")]] void* omnirun_kernels;
}

namespace omnirun {

// An op takes ownership of the tensors on its stack, so each gets a handle of its own.
inline StableIValue box(AtenTensorHandle tensor) {
  AtenTensorHandle own;
  TORCH_ERROR_CODE_CHECK(aoti_torch_new_tensor_handle(tensor, &own));
  return torch::stable::detail::from(own);
}
inline StableIValue box(int64_t value) { return torch::stable::detail::from(value); }
inline StableIValue box(double value) { return torch::stable::detail::from(value); }
inline StableIValue box(bool value) { return torch::stable::detail::from(value); }

// One of omnirun's ops. One that is written in C++ is called directly, and one in Python through the dispatcher.
class Op {
 public:
  explicit Op(const std::string& name) : qualified_name("omnirun::" + name) {
    const std::string symbol = "omnirun_" + name;
    if (omnirun_kernels) kernel = reinterpret_cast<decltype(kernel)>(dlsym(omnirun_kernels, symbol.c_str()));
  }

  template <class... Arguments>
  AOTITorchError operator()(AtenTensorHandle* result, Arguments... arguments) const {
    StableIValue stack[] = {box(arguments)...};
    if (kernel) kernel(stack, sizeof...(arguments), 1);
    else if (const AOTITorchError error = aoti_torch_call_dispatcher(qualified_name.c_str(), "", stack)) return error;
    *result = torch::stable::detail::to<AtenTensorHandle>(stack[0]);
    return AOTI_TORCH_SUCCESS;
  }

 private:
  std::string qualified_name;
  void (*kernel)(StableIValue* stack, uint64_t num_arguments, uint64_t num_outputs) = nullptr;
};

// A call whose first input has fewer elements is a few rows, whose loops end sooner than threads would start and join.
constexpr int64_t MIN_PARALLEL_ELEMENTS = 8192;
inline thread_local bool is_small_call = false;

// The op `run(Tensor[] inputs) -> (Tensor, ...)`, which is how Python calls the generated model.
inline void run(StableIValue* stack, uint64_t, uint64_t num_outputs) {
  const auto list = torch::stable::detail::to<StableListHandle>(stack[0]);
  size_t num_inputs;
  TORCH_ERROR_CODE_CHECK(torch_list_size(list, &num_inputs));
  std::vector<AtenTensorHandle> inputs(num_inputs), outputs(num_outputs);
  for (size_t i = 0; i < num_inputs; i++) {
    StableIValue item;
    TORCH_ERROR_CODE_CHECK(torch_list_get_item(list, i, &item));
    inputs[i] = torch::stable::detail::to<AtenTensorHandle>(item);
  }
  TORCH_ERROR_CODE_CHECK(torch_delete_list(list));
  int64_t elements;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_numel(inputs[0], &elements));
  is_small_call = elements < MIN_PARALLEL_ELEMENTS;
  AOTInductorModel().run_impl(inputs.data(), outputs.data(), nullptr, nullptr);
  for (size_t i = 0; i < num_outputs; i++) stack[i] = torch::stable::detail::from(outputs[i]);
}

}  // namespace omnirun

// Inductor writes the most threads that a loop may have. The step's own count applies when that is lower.
#define num_threads(most) num_threads(omnirun::is_small_call ? 1 : std::min(most, omp_get_max_threads()))
