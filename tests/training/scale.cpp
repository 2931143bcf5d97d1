// A C++ extension that reads its arguments' memory, with no operator between.
#include <torch/csrc/utils/pybind.h>

void scale(const at::Tensor& out, const at::Tensor& x, const at::Tensor& weight) {
  for (int64_t at = 0; at < x.numel(); at++)
    out.data_ptr<float>()[at] = x.data_ptr<float>()[at] * weight.data_ptr<float>()[at % weight.numel()];
}

PYBIND11_MODULE(scale, module) { module.def("scale", scale); }
