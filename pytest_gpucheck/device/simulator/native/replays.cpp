// Lets the tap read an operator's indices at each replay of a graph, just before that operator's kernels run.
#include "graphs.h"

// Returns whether the stream is capturing.
extern "C" bool simulator_at_each_replay(const c10::Stream& stream, const std::vector<c10::Storage>& used,
                                         std::function<void()>& action) {
  try {
    auto* graph = simulator::Graph::capturing(stream);
    if (!graph) return false;
    for (const auto& storage : used) graph->will_use(storage);
    graph->add_kernel(stream, std::move(action));
  } catch (const c10::Error&) {  // The capture has failed, which the operator is about to say.
  }
  return true;
}
