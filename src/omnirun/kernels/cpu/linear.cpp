// A matrix product by itself. linear.py defines it.

#include "ops.h"

namespace {

template <class T>
void multiply_rows(const Tensor& input, const Matrix& matrix, int64_t taps, int64_t dilation, const Tensor& output) {
  const int64_t inputs = matrix.inputs / taps, rows = output.numel() / matrix.outputs;
  const int64_t length = output.size(output.dim() - 2), reach = (taps - 1) * dilation;
  const T* x = data<T>(input);
  T* out = data<T>(output);
  const auto make_row = [=](int64_t row, float* to) {
    const T* from = x + (row + row / length * reach) * inputs;
    for (int64_t tap = 0; tap < taps; tap++, from += dilation * inputs, to += inputs)
      for (int64_t i = 0; i < inputs; i++) to[i] = widen(from[i]);
  };
  const auto finish = [=, outputs = matrix.outputs](int64_t row, Sums sums) {
    T* to = out + row * outputs + sums.first_output;
    for (int64_t i = 0; i < sums.count; i++) store(to + i, sums.values[i]);
  };
  run_team(matrix.scratch_bytes(rows), [&](Worker& worker) { multiply(worker, matrix, rows, make_row, finish); });
}

Tensor linear(Tensor x, Tensor weight, int64_t format, int64_t outputs, int64_t taps, int64_t dilation) {
  STD_TORCH_CHECK(is_real_array(x) && x.dim() >= 2, "linear: the input must be contiguous rows of float32 or bfloat16");
  const Matrix matrix = matrix_of(weight, format, outputs, taps * x.size(x.dim() - 1));
  std::vector<int64_t> sizes(x.dim(), outputs);
  for (int64_t i = 0; i < x.dim() - 1; i++) sizes[i] = x.size(i);
  sizes[x.dim() - 2] -= (taps - 1) * dilation;
  Tensor out = empty(sizes, dtype_of(x));
  (is_bfloat(x) ? multiply_rows<BFloat> : multiply_rows<float>)(x, matrix, taps, dilation, out);
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(omnirun, CPU, library) { library.impl("linear_cpu", TORCH_BOX(&linear)); }
