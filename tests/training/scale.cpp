// A C++ extension that reads its arguments' memory, with no operator between.
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/utils/pybind.h>

void scale(const at::Tensor& out, const at::Tensor& x, const at::Tensor& weight) {
  for (int64_t at = 0; at < x.numel(); at++)
    out.data_ptr<float>()[at] = x.data_ptr<float>()[at] * weight.data_ptr<float>()[at % weight.numel()];
}

using torch::autograd::AutogradContext, torch::autograd::variable_list;

struct Scaled : torch::autograd::Function<Scaled> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& weight) {
    context->save_for_backward({x, weight});
    auto out = x.clone();
    scale(out, x, weight);
    return out;
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    auto saved = context->get_saved_variables();
    auto out = gradients[0].clone(at::MemoryFormat::Contiguous);
    scale(out, out, saved[1]);
    return {out, gradients[0].mul(saved[0]).sum(0)};
  }
};

PYBIND11_MODULE(scale, module) {
  module.def("scale", scale);
  module.def("scaled", [](const at::Tensor& x, const at::Tensor& weight) { return Scaled::apply(x, weight); });
}
