#include "runtime/graph.hpp"

#include "runtime/context.hpp"

namespace tileattn::runtime {
namespace {

struct GraphDriver {
  const SharedLibrary& library;

  TILEATTN_IMPORT(cuStreamCreate);
  TILEATTN_IMPORT(cuStreamDestroy);
  TILEATTN_IMPORT(cuStreamBeginCapture);
  TILEATTN_IMPORT(cuStreamEndCapture);
  TILEATTN_IMPORT(cuGraphInstantiateWithFlags);
  TILEATTN_IMPORT(cuGraphLaunch);
  TILEATTN_IMPORT(cuGraphDestroy);
  TILEATTN_IMPORT(cuGraphExecDestroy);
  TILEATTN_IMPORT(cuEventCreate);
  TILEATTN_IMPORT(cuEventDestroy);
  TILEATTN_IMPORT(cuEventRecord);
  TILEATTN_IMPORT(cuEventSynchronize);

  // CUDA 13's header renames this one to a version that CUDA 12.0's driver lacks.
  decltype(&::cuEventElapsedTime) elapsed_time =
      library.function<decltype(::cuEventElapsedTime)>("cuEventElapsedTime");
};

template <class Object>
using Owned = std::unique_ptr<Object, CUresult (*)(Object*)>;

Owned<CUevent_st> new_event() {
  const auto& cuda = imported<GraphDriver>();
  CUevent event = nullptr;
  driver().check(cuda.cuEventCreate(&event, CU_EVENT_DEFAULT), "create an event");
  return {event, cuda.cuEventDestroy};
}

Owned<CUstream_st> new_stream() {
  const auto& cuda = imported<GraphDriver>();
  CUstream stream = nullptr;
  driver().check(cuda.cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "create a stream");
  return {stream, cuda.cuStreamDestroy};
}

Owned<CUgraphExec_st> record(CUstream stream, const std::function<void(void*)>& queue_work) {
  const auto& cuda = imported<GraphDriver>();
  driver().check(cuda.cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED),
                 "begin to record a graph");
  std::exception_ptr failure;
  try {
    queue_work(stream);
  } catch (...) {
    failure = std::current_exception();  // the recording must end first
  }
  CUgraph graph = nullptr;
  const CUresult ended = cuda.cuStreamEndCapture(stream, &graph);
  const Owned<CUgraph_st> owned_graph(graph, cuda.cuGraphDestroy);
  if (failure) std::rethrow_exception(failure);
  driver().check(ended, "record a graph");

  CUgraphExec executable = nullptr;
  driver().check(cuda.cuGraphInstantiateWithFlags(&executable, graph, 0), "prepare a graph");
  return {executable, cuda.cuGraphExecDestroy};
}

}  // namespace

struct Graph::Handles {
  const Context& context;
  Owned<CUstream_st> stream = new_stream();
  Owned<CUevent_st> start = new_event();
  Owned<CUevent_st> stop = new_event();
  Owned<CUgraphExec_st> executable{nullptr, nullptr};
};

Graph::Graph(const Gpu& gpu, const std::function<void(void*)>& queue_work) {
  const Context& context = context_of(gpu.index);
  const ContextScope current(context);
  handles_.reset(new Handles{.context = context});  // NOLINT(modernize-make-unique): an aggregate
  handles_->executable = record(handles_->stream.get(), queue_work);
}

Graph::Graph(Graph&&) noexcept = default;
Graph::~Graph() = default;

double Graph::seconds(int replays) const {
  const auto& cuda = imported<GraphDriver>();
  const auto& [context, stream, start, stop, executable] = *handles_;
  const ContextScope current(context);
  driver().check(cuda.cuEventRecord(start.get(), stream.get()), "record an event");
  for (int replay = 0; replay < replays; ++replay) {
    driver().check(cuda.cuGraphLaunch(executable.get(), stream.get()), "replay a graph");
  }
  driver().check(cuda.cuEventRecord(stop.get(), stream.get()), "record an event");
  driver().check(cuda.cuEventSynchronize(stop.get()), "finish a graph");
  float milliseconds = 0;
  driver().check(cuda.elapsed_time(&milliseconds, start.get(), stop.get()), "read a time");
  return milliseconds / 1e3 / replays;
}

}  // namespace tileattn::runtime
