// Takes the place of libtorch for kernels that are built for aarch64, and runs their ops for emulated_arm.py.
//
// The kernels are compiled with torch's own headers, which reach torch only through the C functions below. A call's
// stack and tensors lie in memory that both processes share. Nothing in it is freed: the next call overwrites it.

#include <omp.h>
#include <sys/mman.h>
#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <cstring>
#include <iostream>
#include <map>
#include <numeric>
#include <string>
#include <vector>

// What a tensor's handle points to. `Record` in emulated_arm.py has the same layout.
struct AtenTensorOpaque {
  char dtype[32];  // its name in Python
  void* data;
  int64_t dim, sizes[8], strides[8];
};

namespace {

using BoxedOp = void (*)(StableIValue* stack, uint64_t arguments, uint64_t results);

// The ops register themselves before `main`, so this table is made on first use.
std::map<std::string, BoxedOp>& ops() {
  static std::map<std::string, BoxedOp> by_name;
  return by_name;
}

struct Dtype {
  std::string name;
  int64_t bytes;
};
std::vector<Dtype> dtypes;  // A dtype's code is its place here.

int32_t add_dtype(const char* name, int64_t bytes) {
  dtypes.push_back({name, bytes});
  return dtypes.size() - 1;
}

char *unused, *memory_end;  // the part of the shared memory that the current call has not taken

// Fills the memory with NaNs, so that an output which is never written shows.
void* allocate(int64_t bytes) {
  STD_TORCH_CHECK(bytes + 64 <= memory_end - unused, "the shared memory is full");
  void* start = std::memset(unused, 0xff, bytes);
  unused += (bytes + 63) / 64 * 64;
  return start;
}

int64_t numel(AtenTensorHandle tensor) {
  return std::accumulate(tensor->sizes, tensor->sizes + tensor->dim, int64_t(1), std::multiplies());
}

bool is_contiguous(AtenTensorHandle tensor) {
  for (int64_t d = tensor->dim - 1, stride = 1; d >= 0; stride *= tensor->sizes[d--])
    if (tensor->sizes[d] != 1 && tensor->strides[d] != stride) return numel(tensor) == 0;
  return true;
}

int64_t axis(AtenTensorHandle tensor, int64_t d) {
  STD_TORCH_CHECK(-tensor->dim <= d && d < tensor->dim, "the dimension is out of range");
  return d < 0 ? d + tensor->dim : d;
}

template <class To, class From>
AOTITorchError give(To* result, From value) {
  *result = value;
  return AOTI_TORCH_SUCCESS;
}

}  // namespace

extern "C" {

#define DTYPE(prefix, name, bytes)                            \
  static const int32_t name##_code = add_dtype(#name, bytes); \
  int32_t prefix##_dtype_##name() { return name##_code; }

DTYPE(aoti_torch, bool, 1)
DTYPE(aoti_torch, int8, 1)
DTYPE(aoti_torch, int16, 2)
DTYPE(aoti_torch, int32, 4)
DTYPE(aoti_torch, int64, 8)
DTYPE(aoti_torch, uint8, 1)
DTYPE(aoti_torch, uint16, 2)
DTYPE(aoti_torch, uint32, 4)
DTYPE(aoti_torch, uint64, 8)
DTYPE(aoti_torch, bfloat16, 2)
DTYPE(aoti_torch, float16, 2)
DTYPE(aoti_torch, float32, 4)
DTYPE(aoti_torch, float64, 8)
DTYPE(aoti_torch, complex32, 4)
DTYPE(aoti_torch, complex64, 8)
DTYPE(aoti_torch, complex128, 16)
DTYPE(aoti_torch, float8_e4m3fn, 1)
DTYPE(aoti_torch, float8_e4m3fnuz, 1)
DTYPE(aoti_torch, float8_e5m2, 1)
DTYPE(aoti_torch, float8_e5m2fnuz, 1)
DTYPE(torch, float8_e8m0fnu, 1)
DTYPE(torch, float4_e2m1fn_x2, 1)

// No test that runs here calls an op that takes a list.
AOTITorchError torch_list_size(StableListHandle, size_t*) { return AOTI_TORCH_FAILURE; }
AOTITorchError torch_list_get_item(StableListHandle, size_t, StableIValue*) { return AOTI_TORCH_FAILURE; }
AOTITorchError torch_delete_list(StableListHandle) { return AOTI_TORCH_FAILURE; }

size_t aoti_torch_dtype_element_size(int32_t dtype) { return dtypes.at(dtype).bytes; }

AOTITorchError aoti_torch_get_dtype(AtenTensorHandle tensor, int32_t* result) {
  return give(result, std::ranges::find(dtypes, tensor->dtype, &Dtype::name) - dtypes.begin());
}
AOTITorchError aoti_torch_get_data_ptr(AtenTensorHandle tensor, void** result) { return give(result, tensor->data); }
AOTITorchError aoti_torch_get_dim(AtenTensorHandle tensor, int64_t* result) { return give(result, tensor->dim); }
AOTITorchError aoti_torch_get_numel(AtenTensorHandle tensor, int64_t* result) { return give(result, numel(tensor)); }
AOTITorchError aoti_torch_get_size(AtenTensorHandle tensor, int64_t d, int64_t* result) {
  return give(result, tensor->sizes[axis(tensor, d)]);
}
AOTITorchError aoti_torch_get_stride(AtenTensorHandle tensor, int64_t d, int64_t* result) {
  return give(result, tensor->strides[axis(tensor, d)]);
}
AOTITorchError aoti_torch_is_contiguous(AtenTensorHandle tensor, bool* result) {
  return give(result, is_contiguous(tensor));
}
AOTITorchError aoti_torch_new_tensor_handle(AtenTensorHandle tensor, AtenTensorHandle* result) {
  return give(result, tensor);
}

// The kernels ask only for dense tensors.
AOTITorchError aoti_torch_empty_strided(int64_t dim, const int64_t* sizes, const int64_t* strides, int32_t dtype,
                                        int32_t, int32_t, AtenTensorHandle* result) {
  auto* tensor = new (allocate(sizeof(AtenTensorOpaque))) AtenTensorOpaque{.dim = dim};
  std::strcpy(tensor->dtype, dtypes.at(dtype).name.c_str());
  std::copy_n(sizes, dim, tensor->sizes);
  std::copy_n(strides, dim, tensor->strides);
  tensor->data = allocate(numel(tensor) * dtypes.at(dtype).bytes);
  return give(result, tensor);
}

AOTITorchError torch_library_impl(TorchLibraryHandle, const char* name, BoxedOp op, uint64_t) {
  return give(&ops()[name], op);
}
// The kernels only implement ops. Python defines them.
AOTITorchError aoti_torch_library_init_def(const char*, const char*, uint32_t, TorchLibraryHandle*) {
  return AOTI_TORCH_FAILURE;
}
AOTITorchError aoti_torch_library_init_fragment(const char*, const char*, uint32_t, TorchLibraryHandle*) {
  return AOTI_TORCH_FAILURE;
}

AOTITorchError aoti_torch_library_init_impl(const char*, const char*, const char*, uint32_t,
                                            TorchLibraryHandle* result) {
  return give(result, nullptr);
}

AOTITorchError aoti_torch_delete_library_object(TorchLibraryHandle) { return AOTI_TORCH_SUCCESS; }
AOTITorchError aoti_torch_delete_tensor_object(AtenTensorHandle) { return AOTI_TORCH_SUCCESS; }
AOTITorchError torch_delete_stable_ivalue(StableIValue*) { return AOTI_TORCH_SUCCESS; }
uint64_t aoti_torch_abi_version() { return TORCH_ABI_VERSION; }
int32_t aoti_torch_device_type_cpu() { return 0; }
const char* torch_exception_get_what() { return ""; }
const char* torch_exception_get_what_without_backtrace() { return ""; }

}  // extern "C"

// The arguments are the shared memory's file descriptor and size. The first line of output is that memory's address
// here, and the second names the ops. After that, each line of input is a call, and is answered by "done" or an error.
int main(int, char** argv) {
  const int64_t size = std::stoll(argv[2]);
  char* memory = static_cast<char*>(mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, std::stoi(argv[1]), 0));
  STD_TORCH_CHECK(memory != MAP_FAILED, "the shared memory cannot be mapped");
  memory_end = memory + size;
  std::cout << reinterpret_cast<uintptr_t>(memory) << '\n';
  for (const auto& [name, op] : ops()) std::cout << name << ' ';
  std::cout << std::endl;

  std::string name;
  uint64_t stack, arguments, results, used, threads;
  while (std::cin >> name >> stack >> arguments >> results >> used >> threads) {
    unused = memory + used;
    omp_set_num_threads(threads);
    try {
      ops().at(name)(reinterpret_cast<StableIValue*>(stack), arguments, results);
      std::cout << "done" << std::endl;
    } catch (const std::exception& error) {
      std::string message = error.what();
      std::ranges::replace(message, '\n', ' ');
      std::cout << message << std::endl;
    }
  }
}
