#include <filesystem>
#include <fstream>
#include <latch>
#include <map>
#include <set>
#include <thread>

#include <sched.h>
#include <unistd.h>

#include <shardopt/comm/threads.hpp>

#include "support/adversarial_device.hpp"
#include "support/checks.hpp"
#include "support/scenario.hpp"
#include "support/temporary_folder.hpp"

using namespace testing;

static_assert(Device<HostDevice> && Device<AdversarialDevice> && !Device<int>);

TEST_CASE("the default thread count follows the affinity mask, shared among the ranks") {
  std::thread([] {
    cpu_set_t allowed;
    REQUIRE(sched_getaffinity(0, sizeof allowed, &allowed) == 0);
    cpu_set_t mask;
    CPU_ZERO(&mask);
    for (std::size_t cpu = 0; cpu < CPU_SETSIZE && CPU_COUNT(&mask) < 2; ++cpu) {
      if (!CPU_ISSET(cpu, &allowed)) continue;
      CPU_SET(cpu, &mask);
      REQUIRE(sched_setaffinity(0, sizeof mask, &mask) == 0);
      CHECK(HostDevice().threads() == std::min(CPU_COUNT(&mask), detail::read_process_cpu_limit()));
      run_ranks(2, [](auto& comm) { CHECK(comm.device().threads() == 1); });
    }
  }).join();
  CHECK(HostDevice(HostOptions{.threads = 7}).threads() == 7);
  CHECK(HostDevice().isa() == CpuFeatures::detect().best_isa());
}

TEST_CASE("the smallest CPU quota of the process's cgroup and its ancestors limits the thread count") {
  const auto read_limit = [](const std::string& cgroups, std::map<std::string, std::string> files) {
    const TemporaryFolder root;
    files["../../../proc/self/cgroup"] = cgroups;
    for (const auto& [name, text] : files) {
      const auto path = std::filesystem::path(root / ("sys/fs/cgroup/" + name)).lexically_normal();
      std::filesystem::create_directories(path.parent_path());
      std::ofstream(path) << text << '\n';
    }
    return detail::read_process_cpu_limit(root.path());
  };
  CHECK(read_limit("0::/job/task", {{"job/task/cpu.max", "max 100000"}}) == INT_MAX);
  CHECK(read_limit("0::/job/task", {{"job/task/cpu.max", "800000 100000"}, {"job/cpu.max", "175000 50000"}}) == 3);
  CHECK(read_limit("0::/", {{"cpu.max", "10000 100000"}}) == 1);
  CHECK(read_limit("3:cpuset:/other\n2:cpu,cpuacct:/docker/1\n0::/", {{"cpu/cpu.cfs_quota_us", "400000"},
                                                                      {"cpu/cpu.cfs_period_us", "100000"},
                                                                      {"cpu/other/cpu.cfs_quota_us", "100000"},
                                                                      {"cpu/other/cpu.cfs_period_us", "100000"}}) == 4);
  CHECK(read_limit("1:cpu:/", {{"cpu/cpu.cfs_quota_us", "-1"}, {"cpu/cpu.cfs_period_us", "100000"}}) == INT_MAX);
  CHECK(detail::fair_thread_count(1, /*cpu_limit=*/1) == 1);
  CHECK(detail::fair_thread_count(1, /*cpu_limit=*/INT_MAX) == static_cast<int>(detail::allowed_cpus().count()));
}

TEST_CASE("two jobs with threads of their own can step at once") {
  const Scenario scenario(1, model_of({100'003}));
  const Setup setup{.ranks = 1, .threads = 3};
  Trajectory other;
  std::thread thread([&] { other = play(scenario, setup); });
  const Trajectory mine = play(scenario, {.ranks = 1});
  thread.join();
  CHECK(mine.is_identical_to(other));
}

TEST_CASE("the pool's threads all take part") {
  detail::ThreadPool pool(3);
  std::latch all_inside(4);
  std::atomic<int> parts = 0;
  pool.run(4, [&](std::size_t) {
    all_inside.arrive_and_wait();
    ++parts;
  });
  CHECK(parts == 4);
}

TEST_CASE_TEMPLATE("streams run in order, and wait for events as they stood at the call", D, HostDevice,
                   AdversarialDevice) {
  D device(typename D::Options{});
  const Stream first = device.create_stream();
  const Stream second = device.create_stream();
  const Event event = device.create_event();
  CHECK(device.is_done(event));
  std::vector<int> order;
  for (int turn = 0; turn < 3000; ++turn) {
    const Stream stream = turn / 1500 + turn % 700 / 699 == 1 ? first : second;
    device.wait(stream, event);
    device.enqueue(stream, [&order, turn] { order.push_back(turn); });
    device.record(event, stream);
  }
  device.synchronize(event);
  CHECK(order.size() == 3000);
  CHECK(std::is_sorted(order.begin(), order.end()));
  device.destroy(first);
  device.destroy(second);
  CHECK(device.is_done(event));
  device.destroy(event);
}

TEST_CASE("the adversarial device hides its memory, fills it with NaN, and runs work late and out of order") {
  std::set<int> results;
  for (std::uint64_t seed = 0; seed < 16; ++seed) {
    AdversarialDevice device({.seed = seed});
    void* memory = device.allocate(64, Memory::Device);
    std::array<int, 2> ends{};
    REQUIRE(pipe(ends.data()) == 0);
    CHECK(write(ends[1], memory, 1) == -1);  // the kernel reports what would crash a load
    for (const int end : ends) close(end);

    float fresh = 0;
    int winner = 0;
    const Stream other = device.create_stream();
    const Event event = AdversarialDevice::create_event();
    device.copy(&fresh, memory, sizeof fresh, {});
    device.enqueue({}, [&winner] { winner = 1; });
    device.enqueue(other, [&winner] { winner = 2; });
    device.record(event, other);
    device.wait({}, event);
    device.record(event, {});
    CHECK(winner == 0);
    device.synchronize(event);
    CHECK(std::isnan(fresh));
    results.insert(winner);
    AdversarialDevice::destroy(event);
    device.deallocate(memory, 64, Memory::Device);
  }
  CHECK(results == std::set{1, 2});
}

TEST_CASE("the default allocator starts large buffers on a huge page, whatever their size, and refuses absurd ones") {
  constexpr std::size_t kHugePage = 2 << 20;
  detail::HugePageResource allocator;
  for (const std::size_t bytes : {kHugePage, kHugePage + 1, 3 * kHugePage - 1}) {
    auto* const memory = static_cast<char*>(allocator.allocate(bytes));
    CHECK(reinterpret_cast<std::uintptr_t>(memory) % kHugePage == 0);
    memory[0] = memory[bytes - 1] = 1;
    allocator.deallocate(memory, bytes);
  }
  CHECK_THROWS_AS(static_cast<void>(allocator.allocate(std::size_t{1} << 60)), std::bad_alloc);
}
