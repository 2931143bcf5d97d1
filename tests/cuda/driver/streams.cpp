// Streams and events. Work stays in its stream until something waits for it, unless a seed has it run sooner.
//
// Each item of work carries a vector clock: how much of every stream is sure to be done before it starts. So
// memory.cpp can tell that two items race, in whichever order they happen to run.
#include <unistd.h>

#include <algorithm>
#include <deque>
#include <map>
#include <optional>
#include <random>
#include <thread>
#include <vector>

#include "double.h"

namespace {

struct Clock {
  std::map<int, size_t> done;

  void merge(const Clock& other) {
    for (auto [stream, count] : other.done) done[stream] = std::max(done[stream], count);
  }
};

// The first `count` items of a stream.
struct Mark {
  CUstream stream = nullptr;
  size_t count = 0;
};

struct Item {
  std::string name;
  std::function<bool()> run;
  Mark after = {};
  std::function<bool()> is_wanted = {};
  Clock clock = {};
};

}  // namespace

struct CUstream_st {
  int number, gpu;
  // The chance that its next item runs before anything waits for it.
  double haste;
  std::deque<Item> items = {};
  size_t done = 0;
  // That of its end.
  Clock clock = {};
  int queries = 0;
  bool is_destroyed = false;

  Mark end() { return {this, done + items.size()}; }
};

struct CUevent_st {
  unsigned flags;
  int gpu;
  Mark mark = {};
  Clock clock = {};
  int queries = 0;
  bool is_captured = false;
};

namespace {

// What is only asked about now and then stays pending; what is polled is being waited for.
constexpr int QUERIES_THAT_MAKE_A_WAIT = 8;

struct Capture {
  CUstream stream;
  CUstreamCaptureMode mode;
  std::thread::id thread;
  bool is_spoilt = false;
};

// Never destroyed, because the thread of `serve_peers` outlives main.
auto& streams = *new std::vector<CUstream>;
std::map<int, CUstream> default_streams;
// Of each thread, so that tests which run side by side in one process do not wait for each other.
thread_local std::map<int, Mark> last_collectives;
// What the host has seen to be done.
Clock host;
CUstream active = nullptr;
int made = 0;
const size_t seed = setting("DOUBLE_SEED", 0);
std::mt19937_64 dice(seed);
std::optional<Capture> capture;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

bool is_reached(Mark mark) { return !mark.stream || mark.stream->done >= mark.count; }

CUstream add_stream(int number) {
  return streams.emplace_back(new CUstream_st{number, current, seed ? dice() % 4 / 3.0 : 0});
}

CUstream resolve(CUstream stream) {
  if (!stream || stream == CU_STREAM_LEGACY) {
    CUstream& known = default_streams[current];
    return known = known ? known : add_stream(-current);
  }
  REQUIRE(std::count(streams.begin(), streams.end(), stream) && !stream->is_destroyed, "no such stream");
  return stream;
}

bool run_first(CUstream stream) {
  active = stream;
  bool has_ended = stream->items.front().run();
  active = nullptr;
  if (has_ended) stream->items.pop_front(), stream->done++;
  return has_ended;
}

// Runs some of the work that could start now.
void stir() {
  for (size_t turn = 0; seed && turn < 2 * streams.size(); turn++) {
    CUstream stream = streams[dice() % streams.size()];
    auto is_lucky = [&] { return std::bernoulli_distribution(stream->haste)(dice); };
    while (!stream->items.empty() && is_reached(stream->items.front().after) && is_lucky() && run_first(stream)) {
    }
  }
}

// False if a collective is waiting for its peers.
bool run_to(Mark mark) {
  while (stir(), !is_reached(mark)) {
    Mark after = mark.stream->items.front().after;
    if (!(is_reached(after) ? run_first(mark.stream) : run_to(after))) return false;
  }
  return true;
}

// A real GPU goes on while its host is busy elsewhere. Here only a peer that waits can tell.
void serve_peers() {
  for (;; usleep(1000)) {
    std::lock_guard lock(driver);
    for (CUstream stream : streams) {
      auto& items = stream->items;
      auto wanted = std::find_if(items.begin(), items.end(), [](Item& item) { return item.is_wanted && item.is_wanted(); });
      if (wanted != items.end()) run_to({stream, stream->done + (wanted - items.begin()) + 1});
    }
  }
}

bool is_capturing(CUstream stream) { return capture && capture->stream == stream; }

void push(CUstream stream, Item item) {
  // It would go into the graph, which is never launched.
  if (is_capturing(stream)) return count("captured");
  stream->clock.merge(host);
  stream->clock.done[stream->number] = stream->end().count + 1;
  item.clock = stream->clock;
  stream->items.push_back(std::move(item));
  stream->queries = 0;
  stir();
}

// Waits and queries spoil a capture, unless their thread has said that they are safe.
bool spoils_capture(bool is_of_capture) {
  if (!capture) return false;
  bool is_own = capture->thread == std::this_thread::get_id();
  bool is_barred = is_own ? capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED
                          : capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL && capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
  capture->is_spoilt |= is_barred || is_of_capture;
  return is_barred || is_of_capture;
}

void count_wait(const std::string& call, bool spins) {
  count("waits"), count("wait:" + call);
  if (spins) count("spinning_waits");
}

CUresult wait(std::unique_lock<std::recursive_mutex>& lock, Mark mark, Clock clock) {
  while (!run_to(mark)) lock.unlock(), usleep(300), lock.lock();
  return host.merge(clock), CUDA_SUCCESS;
}

CUresult query(Mark mark, const Clock& clock, int& queries) {
  count("queries");
  if (!is_reached(mark) && ++queries == QUERIES_THAT_MAKE_A_WAIT) count("polled_waits");
  queries >= QUERIES_THAT_MAKE_A_WAIT ? void(run_to(mark)) : stir();
  return is_reached(mark) ? (host.merge(clock), CUDA_SUCCESS) : CUDA_ERROR_NOT_READY;
}

CUresult finish(CUstream handle, const char* call) {
  ENTER;
  CUstream stream = resolve(handle);
  if (spoils_capture(is_capturing(stream))) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  return count_wait(call, true), wait(lock, stream->end(), stream->clock);
}

}  // namespace

Moment running() {
  REQUIRE(active, "no work is running");
  return {active->number, active->done + 1, active->items.front().name};
}

int running_gpu() { return active->gpu; }

bool is_ordered_after(const Moment& earlier) { return active->items.front().clock.done[earlier.stream] >= earlier.index; }

void enqueue(CUstream stream, const std::string& name, std::function<void()> work) {
  push(resolve(stream), {name, [work] { return work(), true; }});
}

void enqueue_collective(CUstream handle, const std::string& name, std::function<bool()> work,
                        std::function<bool()> is_wanted) {
  static std::once_flag started;
  std::call_once(started, [] { std::thread(serve_peers).detach(); });
  // At worst a GPU runs NCCL's kernels one at a time. That is no promise, so the clock knows nothing of it.
  CUstream stream = resolve(handle);
  push(stream, {name, work, last_collectives[stream->gpu], is_wanted});
  last_collectives[stream->gpu] = stream->end();
}

CUresult finish_default_stream(const char* call) { return finish(nullptr, call); }

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) {
  ENTER;
  REQUIRE(flags == CU_STREAM_NON_BLOCKING, "it would wait for PyTorch's default stream");
  return *stream = add_stream(++made), CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
  ENTER;
  return resolve(stream)->is_destroyed = true, CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream handle) {
  ENTER;
  CUstream stream = resolve(handle);
  if (spoils_capture(is_capturing(stream))) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  return query(stream->end(), stream->clock, stream->queries);
}

CUresult cuStreamSynchronize(CUstream stream) { return finish(stream, "stream"); }

CUresult cuCtxSynchronize() {
  ENTER;
  if (spoils_capture(true)) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  count_wait("context", true);
  for (CUstream stream : std::vector(streams))
    if (stream->gpu == current) wait(lock, stream->end(), stream->clock);
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned) {
  ENTER;
  CUstream stream = resolve(handle), other = event->mark.stream;
  if (event->is_captured || is_capturing(stream)) return spoils_capture(true), CUDA_ERROR_STREAM_CAPTURE_ISOLATION;
  if (!other || other == stream) return CUDA_SUCCESS;
  std::string pair = std::to_string(stream->number) + "<" + std::to_string(other->number);
  count("stream_wait:" + pair);
  if (const char* dropped = getenv("DOUBLE_DROP_WAIT"); dropped && pair == dropped) return CUDA_SUCCESS;
  stream->clock.merge(event->clock);
  return push(stream, {"a wait", [] { return true; }, event->mark}), CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  ENTER;
  return *event = new CUevent_st{flags, current}, CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
  ENTER;
  return delete event, CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream handle) {
  ENTER;
  CUstream stream = resolve(handle);
  if (stream->gpu != event->gpu) return CUDA_ERROR_INVALID_HANDLE;
  *event = {event->flags, event->gpu, stream->end(), stream->clock, 0, is_capturing(stream)};
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
  ENTER;
  if (event->is_captured) return spoils_capture(true), CUDA_ERROR_CAPTURED_EVENT;
  if (spoils_capture(false)) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  return query(event->mark, event->clock, event->queries);
}

CUresult cuEventSynchronize(CUevent event) {
  ENTER;
  if (event->is_captured) return spoils_capture(true), CUDA_ERROR_CAPTURED_EVENT;
  if (spoils_capture(false)) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  return count_wait("event", !(event->flags & CU_EVENT_BLOCKING_SYNC)), wait(lock, event->mark, event->clock);
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) { return std::swap(*mode, capture_mode), CUDA_SUCCESS; }

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  ENTER;
  REQUIRE(!capture, "not emulated");
  if (!stream) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  return capture = {resolve(stream), mode, std::this_thread::get_id()}, CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  ENTER;
  *status = !is_capturing(resolve(stream)) ? CU_STREAM_CAPTURE_STATUS_NONE
            : capture->is_spoilt           ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                           : CU_STREAM_CAPTURE_STATUS_ACTIVE;
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  ENTER;
  if (!is_capturing(resolve(stream))) return CUDA_ERROR_ILLEGAL_STATE;
  bool is_spoilt = capture->is_spoilt;
  return *graph = nullptr, capture.reset(), is_spoilt ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}
