// Tests the stand-in for NCCL where shardkeep's own tests do not reach. Each rank is a thread with a GPU of its own.
#include <nccl.h>

#include <atomic>
#include <cassert>
#include <cmath>
#include <thread>
#include <vector>

#include "cuda.h"

using Values = std::vector<float>;

struct Rank {
  ncclComm_t comm;
  CUstream stream;

  Rank(ncclUniqueId id, int rank) {
    CUcontext context;
    cuInit(0), cuDevicePrimaryCtxRetain(&context, rank), cuCtxSetCurrent(context);
    cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, 0);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.size = offsetof(ncclConfig_t, splitShare), config.version = NCCL_VERSION(2, 17, 0);
    config.blocking = 0, config.maxCTAs = 1;
    launched(ncclCommInitRankConfig(&comm, 2, id, rank, &config));
  }

  void launched(ncclResult_t status) {
    while (status == ncclInProgress) ncclCommGetAsyncError(comm, &status);
    assert(status == ncclSuccess);
  }

  float* array(Values values) {
    CUdeviceptr address;
    cuMemAlloc(&address, 4 * values.size()), cuMemcpyHtoD(address, values.data(), 4 * values.size());
    return (float*)address;
  }

  Values read(float* array, size_t len) {
    Values values(len);
    cuStreamSynchronize(stream), cuMemcpyDtoH(values.data(), CUdeviceptr(array), 4 * len);
    return values;
  }
};

std::atomic<bool> has_first_read;
std::atomic<int> have_given_up;

void run(ncclUniqueId id, int rank) {
  Rank own(id, rank);
  auto [comm, stream] = own;
  float *part = own.array({1.f + rank}), *all = own.array({0, 0}), *sum = own.array({0}), *other = own.array({0});

  // Three are in flight, out of place, and each reads what the one before wrote.
  own.launched(ncclAllGather(part, all, 1, ncclFloat32, comm, stream));
  own.launched(ncclReduceScatter(all, sum, 1, ncclFloat32, ncclSum, comm, stream));
  ncclGroupStart();
  ncclSend(sum, 1, ncclFloat32, 1 - rank, comm, stream), ncclRecv(other, 1, ncclFloat32, 1 - rank, comm, stream);
  own.launched(ncclGroupEnd());
  // The second rank's GPU takes part although its host does not wait for it.
  while (rank == 1 && !has_first_read) std::this_thread::yield();
  assert(own.read(other, 1) == Values{4.f - 2 * rank} && own.read(all, 2) == (Values{1, 2}));
  has_first_read = true;

  // The counts differ.
  own.launched(ncclAllReduce(all, all, 1 + rank, ncclFloat32, ncclSum, comm, stream));
  auto poll = [&] {
    for (int query = 0; query < 20; query++) assert(cuStreamQuery(own.stream) == CUDA_ERROR_NOT_READY);
  };
  for (poll(), have_given_up++; have_given_up < 2;) std::this_thread::yield();
  poll(), own.launched(ncclInProgress), ncclCommAbort(comm);
  assert(std::isnan(own.read(all, 1)[0]));
}

int main() {
  ncclUniqueId id;
  ncclGetUniqueId(&id);
  std::thread second(run, id, 1);
  run(id, 0), second.join();
}
