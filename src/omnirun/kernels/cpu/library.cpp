// CPU versions of the ops whose PyTorch definitions lie in the folder above. native.py builds this for the host.
// Each output row is summed in an order that ignores the other rows, so a batch never changes a result.

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <omp.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>
#include <utility>
#include <vector>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

namespace {
#include "common.h"
#include "panels.h"

#include "attention.h"
#include "draw.h"
#include "linear.h"
#include "quantized.h"
}  // namespace

STABLE_TORCH_LIBRARY_IMPL(omnirun, CPU, library) {
  library.impl("linear_cpu", TORCH_BOX(&linear));
  library.impl("quantized_linear_cpu", TORCH_BOX(&quantized_linear));
  library.impl("attend_cpu", TORCH_BOX(&attend));
  library.impl("draw_cpu", TORCH_BOX(&draw));
}
