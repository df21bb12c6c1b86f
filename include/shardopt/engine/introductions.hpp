#pragma once

#include <algorithm>
#include <cstdint>

#include <shardopt/engine/handshake.hpp>

namespace shardopt::detail {

/// What a rank has learnt of the others before it allocates anything.
struct Introductions {
  std::uint64_t identity = 0;        ///< equal on all data-parallel ranks, and different between optimizers
  int neighbours = 1;                ///< the ranks that share this one's processors
  std::uint64_t model_identity = 0;  ///< equal on all ranks of the verdict
  bool speaks_for_its_part = true;   ///< in the verdict, where each part's norm must count once

  /// Collective. Ranks compare before they check, so that all of them throw or none does.
  static Introductions make(Backend& backend, const Model& model, const Configuration& configuration) {
    Introductions result;
    try {
      result = among_data_parallel_ranks(backend, model, configuration);
    } catch (const Error& error) {
      if (backend.verdict() != nullptr || backend.replicas() != nullptr)
        backend.abort(error.cause());  // not all have heard
      throw;
    }
    if (backend.verdict() == nullptr) return result;
    Handshake parts(*backend.verdict());
    parts.compare("verdicts", Facts().add_verdict(configuration));
    result.model_identity = parts.agree_on_identity();
    result.speaks_for_its_part = parts.is_first_with(result.identity);
    result.neighbours = std::max(result.neighbours, parts.count_neighbours());
    return result;
  }

 private:
  static Introductions among_data_parallel_ranks(Backend& backend, const Model& model,
                                                 const Configuration& configuration) {
    Backend* const replicas = backend.replicas();
    Facts own_replica;
    own_replica.add({"the replica"},
                    {replicas != nullptr ? join({replicas->rank(), " of ", replicas->size()}) : "the only one"});
    Handshake(backend).compare("topologies", own_replica);
    if (replicas != nullptr)
      Handshake(*replicas).compare("topologies", Facts().add({"the shard"}, {backend.rank(), " of ", backend.size()}));

    Handshake all(backend, replicas);
    all.compare("models", Facts::of(model));
    all.compare("options", Facts::of(configuration));
    all.compare("communicators", Facts()
                                     .add({"the reduction"}, {name_of(backend.reduction())})
                                     .add({"the replicas' reduction"},
                                          {name_of(replicas != nullptr ? replicas->reduction() : Reduction::Ordered)}));
    configuration.check();
    return {.identity = all.agree_on_identity(), .neighbours = all.count_neighbours()};
  }
};

}  // namespace shardopt::detail
