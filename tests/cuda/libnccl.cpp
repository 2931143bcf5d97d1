// A strict stand-in for NCCL, compiled against the real nccl.h.
//
// An id names a folder in TMPDIR. Each member leaves a file there as it joins and for each call, so calls meet
// across processes. Members that differ in the order, count, type or root of a call hang until they are aborted. As
// in a non-blocking communicator, a call reaches its stream only after some polls, and no other may come between.
#include <nccl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include <fstream>
#include <map>
#include <memory>
#include <set>
#include <sstream>
#include <utility>
#include <vector>

#include "double.h"
#include "kernels.h"

namespace {

constexpr int POLLS_TO_START = 3;

bool exists(const std::string& path) { return access(path.c_str(), F_OK) == 0; }

std::string contents(const std::string& path) { return (std::ostringstream() << std::ifstream(path).rdbuf()).str(); }

struct State {
  std::string folder;
  int size, rank, gpu;
  // Locked for as long as this member lives.
  int presence = -1;
  // Shared by all members: whether another is waiting for each.
  volatile bool* is_awaited = nullptr;
  // How many calls there have been in each series. Collectives are one, and each direction between two members another.
  std::map<std::string, int> calls = {};
  ncclResult_t error = ncclSuccess;
  bool is_aborted = false;

  std::string path(const std::string& name, int member) { return folder + "/" + name + "-" + std::to_string(member); }

  bool is_gone(int member) {
    int fd = open(path("member", member).c_str(), O_RDONLY);
    bool is_free = flock(fd, LOCK_SH | LOCK_NB) == 0;
    return close(fd), is_free;
  }
};

enum Kind { ALL_GATHER, REDUCE_SCATTER, BROADCAST, REDUCE, ALL_REDUCE, SEND, RECEIVE };
const char* const NAMES[] = {"all_gather", "reduce_scatter", "broadcast", "reduce", "all_reduce", "send", "recv"};

struct Call {
  Kind kind;
  size_t count;
  ncclDataType_t type;
  // Or the peer.
  int root;
  CUdeviceptr from, to;
  std::shared_ptr<State> state = {};
  std::string name = {};

  bool is_between_two() { return kind >= SEND; }
  Dtype dtype() { return type == ncclFloat32 ? FP32 : type == ncclBfloat16 ? BF16 : FP16; }
  size_t bytes() { return count * (type == ncclUint8 || type == ncclInt8 ? 1 : size_of(dtype())); }

  std::string signature() {
    std::string head = is_between_two() ? "" : NAMES[kind] + std::to_string(root);
    return head + " " + std::to_string(count) + " " + std::to_string(type) + "\n";
  }

  std::string path(int member) { return state->path(name, member) + (kind == RECEIVE ? "-wanted" : ""); }

  // The files that it waits for, and whose they are.
  std::vector<std::pair<int, std::string>> awaited() {
    if (is_between_two()) return {{root, state->path(name, root) + (kind == SEND ? "-wanted" : "")}};
    std::vector<std::pair<int, std::string>> files;
    for (int member = 0; member < state->size; member++) files.push_back({member, path(member)});
    return files;
  }

  // Where part `index` of the result goes. In place, what a member has itself is not written.
  char* output(int index) {
    CUdeviceptr address = to + index * bytes();
    bool is_own = (kind == ALL_GATHER ? index : kind == BROADCAST ? root : -1) == state->rank;
    bool is_absent = kind == SEND || (kind == REDUCE && state->rank != root);
    return is_absent || (is_own && address == from) ? nullptr : (char*)behind(address, bytes(), WRITES);
  }
  int parts() { return kind == ALL_GATHER ? state->size : 1; }

  void post() {
    bool is_silent = kind == RECEIVE || (kind == BROADCAST && state->rank != root);
    size_t sent = is_silent ? 0 : bytes() * (kind == REDUCE_SCATTER ? state->size : 1);
    std::string own = path(state->rank);
    (std::ofstream(own + ".new") << signature()).write((char*)behind(from, sent, READS), sent);
    rename((own + ".new").c_str(), own.c_str());
    state->is_awaited[state->rank] = false;
    // While it runs, or once it is aborted, its result may hold anything.
    for (int index = 0; index < parts(); index++)
      if (char* part = output(index)) memset(part, 0xff, bytes());
  }

  bool have_all_come() {
    bool have_all = true;
    for (auto& [member, file] : awaited()) {
      if (exists(file)) continue;
      state->is_awaited[member] = true, have_all = false;
      // Over sockets NCCL notices a death. Over NVLink it does not.
      if (!setting("DOUBLE_SILENT_DEATH", 0) && state->is_gone(member) && !exists(file)) state->error = ncclRemoteError;
    }
    return have_all;
  }

  // False if the members disagree.
  bool deliver() {
    std::vector<std::string> sent;
    for (auto& [member, file] : awaited()) {
      std::string text = contents(file);
      if (text.rfind(signature(), 0)) return false;
      sent.push_back(text.substr(signature().size()));
    }
    for (int index = 0; index < parts(); index++) {
      char* part = output(index);
      if (!part) continue;
      if (kind == ALL_GATHER || kind == BROADCAST || kind == RECEIVE) {
        memcpy(part, sent[kind == BROADCAST ? root : index].data(), bytes());
        continue;
      }
      for (size_t member = 0; member < sent.size(); member++) {
        Target sum{part, dtype()}, term{&sent[member][kind == REDUCE_SCATTER ? state->rank * bytes() : 0], dtype()};
        for (size_t at = 0; at < count; at++) store(sum, at, (member ? load(sum, at) : 0) + load(term, at));
      }
    }
    return true;
  }
};

// The calls of one group. Like a real kernel, it ends without its peers only if it is aborted.
struct Kernel {
  std::vector<Call> calls;
  bool has_started = false, is_stuck = false;

  bool advance() {
    for (Call& call : calls)
      if (call.state->is_aborted) return true;
    if (!has_started)
      for (Call& call : calls) call.post();
    has_started = true;
    bool have_all = !is_stuck;
    for (Call& call : calls) have_all &= !call.state->error && call.have_all_come();
    for (Call& call : calls)
      if (have_all && !is_stuck && !call.deliver()) {
        fprintf(stderr, "NCCL double: the members differ in call %s (%s here), so it hangs\n", call.name.c_str(), NAMES[call.kind]);
        is_stuck = true;
      }
    return have_all && !is_stuck;
  }

  bool is_wanted() {
    for (Call& call : calls)
      if (!has_started && !call.state->is_aborted && call.state->is_awaited[call.state->rank]) return true;
    return false;
  }
};

}  // namespace

struct ncclComm {
  std::shared_ptr<State> state;
  // What has yet to happen for the last call. It says whether it has.
  std::function<bool()> pending;
  int polls = 0;
};

namespace {

struct Group {
  int depth = 0;
  std::vector<Call> calls;
  std::set<ncclComm_t> communicators;
  cudaStream_t stream;
};
thread_local Group group;

// NCCL takes buffers that are apart, or in place.
bool is_well_placed(Call call) {
  size_t sent = call.bytes() * (call.kind == REDUCE_SCATTER ? call.state->size : 1), got = call.bytes() * call.parts();
  CUdeviceptr own = call.state->rank * call.bytes();
  return call.is_between_two() || call.from + sent <= call.to || call.to + got <= call.from ||
         call.from + (call.kind == REDUCE_SCATTER ? own : 0) == call.to + (call.kind == ALL_GATHER ? own : 0);
}

ncclResult_t start(Call call, ncclComm_t comm, cudaStream_t stream, bool sums = false) {
  std::lock_guard lock(driver);
  State& state = *(call.state = comm->state);
  REQUIRE(!comm->pending, "a call on a communicator that is not ready");
  if (state.error) return state.error;
  bool is_float = call.type == ncclFloat32 || call.type == ncclBfloat16 || call.type == ncclFloat16;
  REQUIRE(is_float || (!sums && (call.type == ncclUint8 || call.type == ncclInt8)), "not emulated");
  REQUIRE(group.calls.empty() || group.stream == stream, "a group with several streams is not emulated");
  REQUIRE(is_well_placed(call), "the buffers overlap, but are not in place");
  if (call.root < 0 || call.root >= state.size) return ncclInvalidArgument;
  std::string own = std::to_string(state.rank), peer = std::to_string(call.root);
  std::string series = call.kind == SEND ? own + "to" + peer : call.kind == RECEIVE ? peer + "to" + own : "all";
  call.name = series + "." + std::to_string(state.calls[series]++);
  count("nccl_calls"), count(std::string("nccl:") + NAMES[call.kind]);
  ncclGroupStart();
  group.calls.push_back(call), group.communicators.insert(comm), group.stream = stream;
  return ncclGroupEnd();
}

}  // namespace

ncclResult_t ncclGroupStart() { return group.depth++, ncclSuccess; }

ncclResult_t ncclGroupEnd() {
  std::lock_guard lock(driver);
  if (!group.depth) return ncclInvalidUsage;
  if (--group.depth || group.calls.empty()) return ncclSuccess;
  auto kernel = std::make_shared<Kernel>(Kernel{group.calls});
  auto unpolled = std::make_shared<size_t>(group.communicators.size());
  for (ncclComm_t comm : group.communicators)
    comm->polls = 0, comm->pending = [kernel, unpolled, stream = group.stream] {
      if (--*unpolled) return true;
      count("launches"), count("launch:nccl");
      // NCCL launches on its communicator's GPU, whichever the polling thread has.
      int own = std::exchange(current, kernel->calls[0].state->gpu);
      enqueue_collective(stream, NAMES[kernel->calls[0].kind], [kernel] { return kernel->advance(); },
                         [kernel] { return kernel->is_wanted(); });
      return current = own, true;
    };
  return group = {}, ncclInProgress;
}

ncclResult_t ncclGetVersion(int* version) { return *version = NCCL_VERSION_CODE, ncclSuccess; }

const char* ncclGetLastError(ncclComm_t) { return ""; }

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "remote process exited" : result == ncclInvalidUsage ? "invalid usage" : "invalid argument";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  snprintf(id->internal, sizeof id->internal, "%s/nccl-XXXXXX", temporary_folder().c_str());
  return mkdtemp(id->internal) ? ncclSuccess : ncclSystemError;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t* config) {
  std::lock_guard lock(driver);
  REQUIRE(config->size == offsetof(ncclConfig_t, splitShare) && config->version == NCCL_VERSION(2, 17, 0), "bad layout");
  REQUIRE(config->magic == 0xcafebeef && config->maxCTAs > 0 && !config->netName, "bad settings");
  REQUIRE(config->blocking == 0, "a blocking communicator cannot be aborted safely");
  CUuuid gpu;
  REQUIRE(cuDeviceGetUuid(&gpu, current) == CUDA_SUCCESS, "the thread has no context");
  auto state = std::make_shared<State>(State{id.internal, size, rank, current});
  std::string own = state->path("member", rank);
  REQUIRE(!exists(own), "an id serves one communicator");
  int flags = open((state->folder + "/awaited").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  REQUIRE(flags >= 0 && size <= 4096 && ftruncate(flags, 4096) == 0, "no such id");
  state->is_awaited = (bool*)mmap(nullptr, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, flags, 0), close(flags);
  std::ofstream(own + ".new") << std::string(gpu.bytes, sizeof gpu) << (getenv("NCCL_HOSTID") ?: "");
  state->presence = open((own + ".new").c_str(), O_CLOEXEC);
  flock(state->presence, LOCK_EX), rename((own + ".new").c_str(), own.c_str());
  count("communicators");
  *comm = new ncclComm{state, [state] {
    std::set<std::string> places;
    for (int member = 0; member < state->size; member++) {
      if (!exists(state->path("member", member))) return false;
      places.insert(contents(state->path("member", member)));
    }
    // Two ranks may not share a GPU of one host.
    return state->error = int(places.size()) < state->size ? ncclInvalidUsage : ncclSuccess, true;
  }};
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* status) {
  std::lock_guard lock(driver);
  if (comm->pending && ++comm->polls >= POLLS_TO_START && comm->pending()) comm->pending = nullptr;
  return *status = comm->pending ? ncclInProgress : comm->state->error, ncclSuccess;
}

// The real one frees memory, which waits for the whole GPU, and may wait until the machine's other members abort too.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (!comm) return ncclSuccess;
  std::unique_lock lock(driver);
  std::shared_ptr<State> state = comm->state;
  state->is_aborted = true, close(state->presence), delete comm;
  lock.unlock();
  int own = std::exchange(current, state->gpu);
  cuCtxSynchronize(), current = own;
  for (int member = 0; member < state->size; member++)
    while (exists(state->path("member", member)) && !state->is_gone(member)) usleep(1000);
  return ncclSuccess;
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  return start({ALL_GATHER, count, type, 0, CUdeviceptr(from), CUdeviceptr(to)}, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
  REQUIRE(op == ncclSum, "not emulated");
  return start({REDUCE_SCATTER, count, type, 0, CUdeviceptr(from), CUdeviceptr(to)}, comm, stream, true);
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  return start({BROADCAST, count, type, root, CUdeviceptr(from), CUdeviceptr(to)}, comm, stream);
}

ncclResult_t ncclReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  REQUIRE(op == ncclSum, "not emulated");
  return start({REDUCE, count, type, root, CUdeviceptr(from), CUdeviceptr(to)}, comm, stream, true);
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  REQUIRE(op == ncclSum, "not emulated");
  return start({ALL_REDUCE, count, type, 0, CUdeviceptr(from), CUdeviceptr(to)}, comm, stream, true);
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  return start({SEND, count, type, peer, CUdeviceptr(from), 0}, comm, stream);
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  return start({RECEIVE, count, type, peer, 0, CUdeviceptr(to)}, comm, stream);
}
