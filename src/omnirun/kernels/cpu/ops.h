// What an op needs from torch.
//
// Each op here is the CPU version of something that has a plain definition in PyTorch. Each output row is summed in
// an order that ignores the other rows and the number of threads, so a batch never changes a result.

#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <vector>

#include "products.h"

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

// Gives `function` to torch as the op `name`. It also exports it, so that a compiled build can call it directly.
#define IMPLEMENT_OP(name, function)                                                                                  \
  extern "C" [[gnu::visibility("default")]] void omnirun_##name(StableIValue* stack, uint64_t in, uint64_t out) {     \
    TORCH_BOX(&function)(stack, in, out);                                                                             \
  }                                                                                                                   \
  STABLE_TORCH_LIBRARY_IMPL(omnirun, CPU, library) { library.impl(#name, omnirun_##name); }

template <class T>
T* data(const Tensor& tensor) {
  return static_cast<T*>(tensor.data_ptr());
}

inline bool is_bfloat(const Tensor& tensor) { return tensor.scalar_type() == ScalarType::BFloat16; }

// Whether a tensor can be read as a plain array of this type.
inline bool is_array(const Tensor& tensor, ScalarType type) {
  return tensor.scalar_type() == type && tensor.is_contiguous();
}

inline bool is_real_array(const Tensor& tensor) {
  return is_array(tensor, ScalarType::Float) || is_array(tensor, ScalarType::BFloat16);
}

inline Tensor empty(std::vector<int64_t> sizes, int32_t dtype) {
  std::vector<int64_t> strides(sizes.size(), 1);
  for (size_t i = sizes.size() - 1; i > 0; i--) strides[i - 1] = strides[i] * sizes[i];
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), dtype,
                                                  aoti_torch_device_type_cpu(), 0, &handle));
  return Tensor(handle);
}

inline int32_t dtype_of(const Tensor& tensor) {
  return is_bfloat(tensor) ? aoti_torch_dtype_bfloat16() : aoti_torch_dtype_float32();
}

// The matrix in a weight that packing.py has laid out. `format` is what its `format_of` says of the weight.
inline Matrix matrix_of(const Tensor& weight, int64_t format, int64_t outputs, int64_t inputs) {
  const int64_t size = weight.element_size();
  Matrix matrix = {data<char>(weight), FORMATS.at(format), outputs, inputs};
  matrix.stripe_stride = weight.stride(0) * size;
  STD_TORCH_CHECK(weight.size(0) == STRIPES && weight.size(1) == matrix.panels &&
                      weight.size(2) * weight.size(3) * size == matrix.panel_bytes,
                  "the input does not fit the packed weight");
  return matrix;
}

// The ops that frames.cpp is made of.
Tensor linear(Tensor x, Tensor weight, int64_t format, int64_t outputs, int64_t taps, int64_t dilation);
Tensor decoder(Tensor x, Tensor table, Tensor final_norm, Tensor rope, Tensor keys, Tensor values, Tensor tables,
               Tensor slots, Tensor positions, int64_t heads, int64_t kv_heads, int64_t inner, int64_t window,
               double eps);
Tensor draw(Tensor scores, Tensor knobs, Tensor seeds, Tensor counters);
