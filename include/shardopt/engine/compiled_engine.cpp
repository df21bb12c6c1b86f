// The engine as an object file, for programs that define SHARDOPT_COMPILED_ENGINE.
#include <shardopt/engine/coordinator.hpp>
#include <shardopt/engine/make_engine.hpp>

namespace shardopt::detail {

std::shared_ptr<Engine> make_compiled_engine(const std::shared_ptr<Backend>& backend, const Model& model,
                                             Configuration configuration) {
  return Coordinator::create(backend, model, std::move(configuration));
}

}  // namespace shardopt::detail
