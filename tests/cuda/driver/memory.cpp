// Memory and copies. Device addresses are pages that the host cannot touch, and new memory holds NaN. Shared
// memory is a memfd, so it crosses processes. A freed address is never used again, so late work is caught.
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <memory>
#include <vector>

#include "double.h"

namespace {

constexpr size_t PAGE = 2 << 20;

struct Access {
  // Within the allocation.
  size_t start, end;
  Use use;
  Moment moment;
};

struct Range {
  size_t bytes;
  char* host = nullptr;
  // What each GPU may do with it.
  std::map<int, CUmemAccess_flags> rights = {};
  // Those that later work could still race with, through any mapping of the same memory.
  std::shared_ptr<std::vector<Access>> accesses = std::make_shared<std::vector<Access>>();
};

// Never destroyed, because work may run while the process exits.
auto& ranges = *new std::map<CUdeviceptr, Range>;
auto& page_locked = *new std::map<char*, size_t>;
auto& accesses_by_file = *new std::map<ino_t, std::weak_ptr<std::vector<Access>>>;
std::map<int, size_t> taken;

size_t capacity() { return setting("DOUBLE_GPU_BYTES", 2ull << 30); }

CUdeviceptr reserve(size_t bytes) {
  auto address = CUdeviceptr(mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  ranges[address] = {bytes};
  return address;
}

void* locked(const void* host, size_t bytes) {
  auto found = page_locked.upper_bound((char*)host);
  REQUIRE(found != page_locked.begin(), "the host's memory is not page-locked");
  --found;
  REQUIRE((char*)host + bytes <= found->first + found->second, "the host's memory is not page-locked");
  return (void*)host;
}

// Whether a fork would share the page with its child until either writes to it.
bool is_copied_on_write(const void* host) {
  std::ifstream mappings("/proc/self/smaps");
  size_t start = 0, end = 0;
  for (std::string line; std::getline(mappings, line);) {
    if (size_t from, to; sscanf(line.c_str(), "%zx-%zx", &from, &to) == 2) start = from, end = to;
    if (line.rfind("VmFlags:", 0) == 0 && start <= size_t(host) && size_t(host) < end)
      return line.find(" sh") == line.npos && line.find(" dc") == line.npos;
  }
  return false;
}

std::string describe(const Access& access) {
  return access.moment.name + (access.use == READS ? " reads" : " writes") + " in stream " + std::to_string(access.moment.stream);
}

void note(std::vector<Access>& accesses, Access now) {
  for (Access& earlier : accesses) {
    bool clashes = earlier.start < now.end && now.start < earlier.end && (earlier.use == WRITES || now.use == WRITES);
    REQUIRE(!clashes || is_ordered_after(earlier.moment),
            "a race: " + describe(earlier) + " what " + describe(now) + ", and no wait orders them");
  }
  auto is_replaced = [&](Access& earlier) {
    bool is_covered = now.start <= earlier.start && earlier.end <= now.end;
    return is_covered && (now.use == WRITES || (earlier.use == READS && is_ordered_after(earlier.moment)));
  };
  accesses.erase(std::remove_if(accesses.begin(), accesses.end(), is_replaced), accesses.end());
  accesses.push_back(now);
}

}  // namespace

void* behind(CUdeviceptr address, size_t bytes, Use use) {
  if (!bytes) return nullptr;
  auto found = ranges.upper_bound(address);
  REQUIRE(found != ranges.begin(), running().name + " uses an address that the device does not have");
  auto& [start, range] = *--found;
  CUmemAccess_flags rights = range.rights[running_gpu()];
  REQUIRE(rights && address + bytes <= start + range.bytes, running().name + " uses memory that is not mapped");
  REQUIRE(use == READS || rights == CU_MEM_ACCESS_FLAGS_PROT_READWRITE, running().name + " writes to read-only memory");
  static bool allows_races = setting("DOUBLE_ALLOW_RACES", 0);
  if (!allows_races) note(*range.accesses, {address - start, address - start + bytes, use, running()});
  return range.host + (address - start);
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  ENTER;
  return *free = capacity() - taken[current], *total = capacity(), CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  ENTER;
  if (!bytes) return CUDA_ERROR_INVALID_VALUE;
  if (bytes > capacity() - taken[current]) return CUDA_ERROR_OUT_OF_MEMORY;
  taken[current] += bytes, *address = reserve(bytes), count("allocations");
  ranges[*address] = {bytes, (char*)memset(malloc(bytes), 0xff, bytes), {{current, CU_MEM_ACCESS_FLAGS_PROT_READWRITE}}};
  return CUDA_SUCCESS;
}

// The real one may wait for the whole GPU, but does not promise to.
CUresult cuMemFree(CUdeviceptr address) {
  ENTER;
  Range& range = ranges.at(address);
  count("waits"), count("wait:free");
  taken[current] -= range.bytes, free(range.host), ranges.erase(address);
  return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t* page, const CUmemAllocationProp*, CUmemAllocationGranularity_flags) {
  return *page = PAGE, CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes, const CUmemAllocationProp* wanted,
                     unsigned long long flags) {
  ENTER;
  REQUIRE(bytes % PAGE == 0 && !flags && wanted->type == CU_MEM_ALLOCATION_TYPE_PINNED, "bad size or type");
  REQUIRE(wanted->requestedHandleTypes == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, "not exportable");
  REQUIRE(wanted->location.id == current, "for another GPU");
  if (bytes > capacity() - taken[current]) return CUDA_ERROR_OUT_OF_MEMORY;
  taken[current] += bytes, *handle = memfd_create("device", MFD_CLOEXEC), count("allocations");
  REQUIRE(write(*handle, std::string(bytes, '\xff').data(), bytes) == ssize_t(bytes), "no memory");
  return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void* fd, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType type,
                                      unsigned long long flags) {
  REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && !flags, "bad type");
  return *(int*)fd = dup(handle), count("exports"), CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* fd, CUmemAllocationHandleType type) {
  ENTER;
  int copy = type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR ? dup(int(size_t(fd))) : -1;
  return *handle = copy, count("imports"), copy < 0 ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  REQUIRE(close(handle) == 0, "released twice");
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t, CUdeviceptr, unsigned long long flags) {
  ENTER;
  REQUIRE(bytes % PAGE == 0 && !flags, "bad size");
  return *address = reserve(bytes), CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
  ENTER;
  struct stat file;
  if (fstat(handle, &file) || size_t(file.st_size) != bytes || offset || flags) return CUDA_ERROR_NOT_SUPPORTED;
  REQUIRE(ranges.at(address).bytes == bytes, "not reserved");
  Range& range = ranges[address];
  range.host = (char*)mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, handle, 0);
  if (auto known = accesses_by_file[file.st_ino].lock()) range.accesses = known;
  return accesses_by_file[file.st_ino] = range.accesses, CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes, const CUmemAccessDesc* access, size_t count) {
  ENTER;
  Range& range = ranges.at(address);
  REQUIRE(range.host && range.bytes == bytes, "not mapped");
  for (; count--; access++) range.rights[access->location.id] = access->flags;
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
  ENTER;
  Range& range = ranges.at(address);
  if (!range.host || range.bytes != bytes) return CUDA_ERROR_INVALID_VALUE;
  munmap(range.host, bytes), range = {bytes};
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes) {
  ENTER;
  REQUIRE(!ranges.at(address).host && ranges.at(address).bytes == bytes, "still mapped");
  return ranges.erase(address), CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void* host, size_t bytes, unsigned) {
  ENTER;
  if (!bytes) return CUDA_ERROR_INVALID_VALUE;
  REQUIRE(!is_copied_on_write(host), "a fork could move these pages away from the GPU");
  count("bytes_page_locked", bytes);
  return page_locked.emplace((char*)host, bytes).second ? CUDA_SUCCESS : CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
}

CUresult cuMemHostUnregister(void* host) {
  ENTER;
  return page_locked.erase((char*)host) ? CUDA_SUCCESS : CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t bytes, CUstream stream) {
  ENTER;
  count("launches"), count("launch:memset");
  enqueue(stream, "a memset", [=] { std::fill_n((char*)behind(address, bytes, WRITES), bytes, value); });
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  ENTER;
  REQUIRE(to + bytes <= from || from + bytes <= to, "a copy overlaps itself");
  count("launches"), count("launch:copy");
  enqueue(stream, "a copy", [=] { std::copy_n((char*)behind(from, bytes, READS), bytes, (char*)behind(to, bytes, WRITES)); });
  return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  ENTER;
  count("copies_to_device"), count("bytes_to_device", bytes);
  enqueue(stream, "an upload", [=] { std::copy_n((char*)locked(from, bytes), bytes, (char*)behind(to, bytes, WRITES)); });
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  ENTER;
  count("copies_to_host"), count("bytes_to_host", bytes);
  enqueue(stream, "a download", [=] { std::copy_n((char*)behind(from, bytes, READS), bytes, (char*)locked(to, bytes)); });
  return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t bytes) {
  ENTER;
  count("copies_to_device"), count("bytes_to_device", bytes);
  enqueue(nullptr, "an upload", [=] { std::copy_n((char*)from, bytes, (char*)behind(to, bytes, WRITES)); });
  return lock.unlock(), finish_default_stream("copy");
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t bytes) {
  ENTER;
  count("copies_to_host"), count("bytes_to_host", bytes);
  enqueue(nullptr, "a download", [=] { std::copy_n((char*)behind(from, bytes, READS), bytes, (char*)to); });
  return lock.unlock(), finish_default_stream("copy");
}
