#pragma once

#include <deque>
#include <optional>
#include <type_traits>

#include <shardopt/comm/threads.hpp>

#include "rig_on_device.hpp"
#include "spied_transport.hpp"

namespace testing {

/// Calls `body` with a stream for the user's work: on the host the thread itself, and elsewhere a new one.
template <class Comm>
void run_as_rank(const Topology<Comm>& topology, int number, const std::function<void(Rank&)>& body) {
  auto& device = topology.shards().device();
  if constexpr (std::same_as<decltype(device), HostDevice&>) {
    RankOf rank(topology, number, {});
    body(rank);
  } else {
    const detail::Owned stream(device, device.create_stream());
    RankOf rank(topology, number, stream);
    body(rank);
  }
}

/// `options_for(first)` gives the device's options: `first` is null for a rank's first communicator, and then its
/// device.
template <class D, class OptionsFor>
void run_on_threads(const Setup& setup, const OptionsFor& options_for, const std::function<void(Rank&)>& body) {
  using Comm = std::conditional_t<RunsHostTasks<D>, QueuedCommunicator<SpiedTransport, D>,
                                  CopyingCommunicator<SpiedTransport, D>>;
  const int ranks = setup.ranks * setup.replicas * setup.parts;
  std::deque<ThreadGroup> rows, columns;
  while (std::ssize(rows) < ranks / setup.ranks) rows.emplace_back(setup.ranks, setup.deadline);
  while (std::ssize(columns) < ranks / setup.replicas) columns.emplace_back(setup.replicas, setup.deadline);
  ThreadGroup everyone(ranks, setup.deadline);

  run_ranks(ranks,
            [&](auto& threads) {
              const int rank = threads.rank(), shard = rank % setup.ranks, row = rank / setup.ranks;
              std::optional<Comm> shards, replicas, verdict;
              const auto join = [&](std::optional<Comm>& comm, ThreadGroup& group, int seat) -> Comm& {
                SpiedTransport transport(group, seat, rank, setup.spy);
                const typename D::Options options = options_for(shards ? &shards->device() : nullptr);
                if constexpr (RunsHostTasks<D>)
                  return comm.emplace(std::move(transport), options, setup.overlap);
                else
                  return comm.emplace(std::move(transport), options);
              };
              Topology topology(join(shards, rows[static_cast<std::size_t>(row)], shard));
              const int column = row / setup.replicas * setup.ranks + shard;
              if (setup.replicas > 1)
                topology = topology.with_replicas(
                    join(replicas, columns[static_cast<std::size_t>(column)], row % setup.replicas));
              if (setup.parts > 1) topology = topology.with_verdict(join(verdict, everyone, rank));
              try {
                run_as_rank(topology, rank, body);
              } catch (...) {
                shards->abort(detail::describe_current_exception());
                throw;
              }
            },
            {.overlap = false, .device = {.threads = 1}});
}

}  // namespace testing
