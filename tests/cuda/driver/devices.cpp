// The machine's GPUs, and which of them a process sees.
#include <algorithm>
#include <sstream>
#include <vector>

#include "double.h"

std::recursive_mutex driver;
thread_local int current = -1;

namespace {

constexpr int GPUS = 8;

// The numbers on this machine of the visible GPUs, once cuInit has read them.
std::vector<int> visible;

// Every byte of a GPU's UUID is 0xa0 plus its number.
std::string name_of(int gpu) {
  std::string name = "GPU";
  for (int bytes : {4, 2, 2, 2, 6})
    for (name += '-'; bytes--;) name += "a" + std::to_string(gpu);
  return name;
}

// An entry is a number, or the start of exactly one UUID. Any other gives -1.
int gpu_named(const std::string& entry) {
  char* end;
  long number = strtol(entry.c_str(), &end, 10);
  if (end != entry.c_str()) return number < GPUS ? number : -1;
  std::vector<int> matches;
  for (int gpu = 0; gpu < GPUS; gpu++)
    if (name_of(gpu).rfind(entry, 0) == 0) matches.push_back(gpu);
  return matches.size() == 1 ? matches[0] : -1;
}

// The list ends at its first bad entry, and a GPU that is named twice leaves none.
std::vector<int> read_visible() {
  const char* list = getenv("CUDA_VISIBLE_DEVICES");
  std::istringstream entries(list ? list : "0,1,2,3,4,5,6,7");
  std::vector<int> gpus;
  for (std::string entry; std::getline(entries, entry, ',') && gpu_named(entry) >= 0;) {
    if (std::count(gpus.begin(), gpus.end(), gpu_named(entry))) return {};
    gpus.push_back(gpu_named(entry));
  }
  return gpus;
}

}  // namespace

#define ENTER_DEVICE(device)                               \
  std::lock_guard lock(driver);                            \
  if (visible.empty()) return CUDA_ERROR_NOT_INITIALIZED;  \
  if (size_t(device) >= visible.size()) return CUDA_ERROR_INVALID_DEVICE

CUresult cuGetErrorString(CUresult error, const char** text) {
  bool is_of_capture = error >= CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED && error <= CUDA_ERROR_CAPTURED_EVENT;
  *text = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory"
          : is_of_capture                   ? "operation not permitted when stream is capturing"
                                            : "invalid call";
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) { return *version = setting("DOUBLE_DRIVER", 12010), CUDA_SUCCESS; }

CUresult cuInit(unsigned flags) {
  std::lock_guard lock(driver);
  if (flags) return CUDA_ERROR_INVALID_VALUE;
  if (visible.empty()) visible = read_visible();
  return visible.empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  ENTER_DEVICE(0);
  return *count = visible.size(), CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  ENTER_DEVICE(ordinal);
  return *device = ordinal, CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  ENTER_DEVICE(device);
  return memset(uuid->bytes, 0xa0 + visible[device], sizeof uuid->bytes), CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  ENTER_DEVICE(device);
  REQUIRE(attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, "not emulated");
  return *value = setting("DOUBLE_COMPUTE_MODE", CU_COMPUTEMODE_DEFAULT), CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  ENTER_DEVICE(device);
  return *context = CUcontext(size_t(device) + 1), count("contexts"), CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) { return current = int(size_t(context)) - 1, CUDA_SUCCESS; }
