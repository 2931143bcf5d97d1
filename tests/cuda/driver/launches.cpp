// Runs the kernels' own source, one thread after another.
#include <map>
#include <tuple>
#include <vector>

#include "double.h"
#include "kernels.h"

struct CUfunc_st {
  std::string name;
  // Copies the arguments, as the driver does before it returns.
  std::function<std::function<void()>(void**)> bind;
};

struct CUmod_st {
  std::string ptx;
};

namespace {

// Turns a kernel's arguments into what the host can use.
template <class T>
T reachable(T value, u64) {
  return value;
}
Source reachable(Source array, u64 len) {
  return {behind(CUdeviceptr(array.address), len * size_of(array.dtype), READS), array.dtype};
}
Target reachable(Target array, u64 len) {
  return {array.address ? behind(CUdeviceptr(array.address), len * size_of(array.dtype), WRITES) : nullptr, array.dtype};
}
float* reachable(float* array, u64 len) { return (float*)reachable(Target{array, FP32}, len).address; }
double* reachable(double* sums, u64 len) { return (double*)behind(CUdeviceptr(sums), len * sizeof *sums, WRITES); }
Table reachable(Table table, u64) {
  static std::vector<Segment> copies;
  auto segments = (Segment*)behind(CUdeviceptr(table.segments), table.len * sizeof(Segment), READS);
  copies.assign(segments, segments + table.len);
  for (Segment& segment : copies) segment.array = reachable(segment.array, segment.len);
  return {copies.data(), table.len};
}

template <class... Parameters>
auto bind(void (*kernel)(u64, Parameters...)) {
  return [kernel](void** pointers) {
    auto next = [&] { return *pointers++; };
    u64 len = *(u64*)next();
    std::tuple<Parameters...> copies{*(Parameters*)next()...};
    return [=] {
      auto arguments = std::apply([&](auto... each) { return std::tuple{len, reachable(each, len)...}; }, copies);
      // Backwards, so that no kernel can count on the order.
      for (blockIdx.x = gridDim.x; blockIdx.x-- > 0;)
        for (threadIdx.x = blockDim.x; threadIdx.x-- > 0;) std::apply(kernel, arguments);
    };
  };
}

#define KERNEL(name) {#name, {#name, bind(name)}}
std::map<std::string, CUfunc_st> functions = {KERNEL(combine), KERNEL(scale), KERNEL(squares), KERNEL(adam), KERNEL(sgd)};

}  // namespace

CUresult cuModuleLoadData(CUmodule* module, const void* ptx) {
  ENTER;
  return *module = new CUmod_st{(const char*)ptx}, CUDA_SUCCESS;
}

// With lazy loading this is where the real driver loads a kernel, and may wait for the whole GPU.
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  ENTER;
  if (module->ptx.find(std::string(".entry ") + name + "(") == std::string::npos) return CUDA_ERROR_NOT_FOUND;
  return *function = &functions.at(name), count("kernel_loads"), CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void** arguments,
                        void** extra) {
  ENTER;
  if (!blocks || !threads || threads > 1024) return CUDA_ERROR_INVALID_VALUE;
  REQUIRE(grid_y * grid_z * block_y * block_z == 1 && !shared_bytes && !extra, "not emulated");
  count("launches"), count("launch:" + function->name);
  enqueue(stream, function->name, [=, run = function->bind(arguments)] { gridDim = {blocks}, blockDim = {threads}, run(); });
  return CUDA_SUCCESS;
}
