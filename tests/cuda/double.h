// What the files of the two doubles share. They abort on any misuse that a real GPU might forgive by luck.
// README.md lists their settings and counts.
#pragma once
#include <cuda.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <mutex>
#include <string>

#define REQUIRE(condition, what)                                                                 \
  do {                                                                                           \
    if (!(condition)) {                                                                          \
      fprintf(stderr, "CUDA double: %s (%s)\n", std::string(what).c_str(), __PRETTY_FUNCTION__); \
      abort();                                                                                   \
    }                                                                                            \
  } while (0)

// Every call holds it, except while it waits.
extern std::recursive_mutex driver;

// The calling thread's GPU, among the visible ones, or -1.
extern thread_local int current;

#define ENTER                    \
  std::unique_lock lock(driver); \
  if (current < 0) return CUDA_ERROR_INVALID_CONTEXT

inline size_t setting(const char* name, size_t otherwise) { return getenv(name) ? atoll(getenv(name)) : otherwise; }
inline std::string temporary_folder() { return getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp"; }

// Adds to one of this process's counts.
void count(const std::string& name, size_t amount = 1);

// Queues work that ends as soon as it starts.
void enqueue(CUstream stream, const std::string& name, std::function<void()> work);

// Queues a kernel of NCCL's, which is tried until it returns true. While `is_wanted`, a peer is waiting for it.
void enqueue_collective(CUstream stream, const std::string& name, std::function<bool()> work,
                        std::function<bool()> is_wanted);

// Has the calling thread wait for all that the legacy default stream has now.
CUresult finish_default_stream(const char* call);

// A place in a stream.
struct Moment {
  int stream;
  size_t index;
  std::string name;
};

// The work that is running, its GPU, and whether it is ordered after other work.
Moment running();
int running_gpu();
bool is_ordered_after(const Moment& earlier);

enum Use { READS, WRITES };

// Where the host has these bytes of the device. Only running work may ask.
void* behind(CUdeviceptr address, size_t bytes, Use use);
