// The main program of the tests on a real GPU, and those that only a real one can run.
#define DOCTEST_CONFIG_IMPLEMENT
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>

#include <shardopt/conformance.hpp>

#include "cuda_rig.hpp"
#include "support/checks.hpp"

using namespace testing;

namespace {

std::string from_environment(const char* name, const char* fallback) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing sets any
  return value != nullptr ? value : fallback;
}

constexpr std::chrono::seconds kDeadline(15);

/// Alone, or with the other processes that were given the same RENDEZVOUS.
NcclSeat seat_for(std::string_view test) {
  return nccl_seat(detail::join({from_environment("RENDEZVOUS", "nccl-rendezvous"), test}),
                   std::stoi(from_environment("RANK", "0")), std::stoi(from_environment("WORLD_SIZE", "1")), kDeadline);
}

}  // namespace

TEST_SUITE("nccl") {
  TEST_CASE("NCCL conforms under either reduction") {
    for (const Reduction reduction : {Reduction::Ordered, Reduction::Native}) {
      NcclCommunicator comm(seat_for(name_of(reduction)), {kDeadline, reduction});
      check_nccl(comm);
    }
  }

  TEST_CASE("an abort reaches every rank") {
    NcclCommunicator comm(seat_for("abort"), {kDeadline});
    check_abort(comm);
  }

  TEST_CASE("a borrowed communicator works, and can be destroyed after an abort") {
    const NcclSeat seat = seat_for("borrowed");
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclComm_t own = nullptr;
    ncclCommInitRankConfig(&own, seat.size, seat.id, seat.rank, &config);
    {
      NcclCommunicator comm(own, {kDeadline});
      check_transfers(comm);
      check_abort(comm);
    }
    CHECK(ncclCommDestroy(own) == ncclSuccess);
  }
}

TEST_CASE("a step reaches every part of a tensor of more than 2^31 elements" * doctest::test_suite("large")) {
  constexpr std::size_t kCount = (std::size_t{1} << 31) + 17;
  using Real = PartitionedOptimizer<Stage::One, Bf16>;
  const Options<> options{.groups = {{.lr = 0.5}}, .bucket_elements = 2 * kCount};  // all in one launch
  std::size_t free = 0, total = 0;
  CudaDevice::check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
  if (free < Real::plan(model_of({kCount}), 1, options).device() + (std::size_t{1} << 30)) {
    MESSAGE("skipped: this GPU is too small");
    return;
  }
  run_ranks<CudaDevice>(1, [&](auto& comm) {
    Real optimizer(model_of({kCount}), comm, options);
    optimizer.initialize([](TensorId, std::size_t, std::span<float>) {});
    auto pass = optimizer.begin_backward({.last = true});
    const std::span<BFloat16> gradient = pass.gradients(0)[kA];
    CudaDevice::check(cudaMemsetAsync(gradient.data(), 0x3C, gradient.size_bytes(), cudaStreamLegacy),
                      "cudaMemsetAsync");
    pass.finish();
    CHECK(optimizer.step().applied());
    for (const std::size_t first : {std::size_t{0}, (std::size_t{1} << 31) - 1, kCount - 2}) {
      Values masters(2);
      optimizer.read(kA, Field::Master, first, masters);
      CHECK(all_near(masters, -0.5, 1e-5));
    }
  });
}

TEST_CASE("the conversion instructions give the CPU's bits for every value but NaN" * doctest::test_suite("large")) {
  constexpr std::size_t kChunk = std::size_t{1} << 24;
  CudaDevice device;
  HostDevice cpu;
  const detail::OwnedMemory<CudaDevice> source(device, 4 * kChunk, Memory::Pinned),
      found(device, 4 * kChunk, Memory::Pinned);
  std::vector<std::byte> expected(4 * kChunk);
  const auto count_mismatches = [&]<class To>(std::type_identity<To>, ConstElements from) {
    const Elements on_gpu{found.data(), from.count, kFormatOf<To>}, on_cpu{expected.data(), from.count, kFormatOf<To>};
    device.launch(kernels::Convert{on_gpu, from, false}, {});
    cpu.launch(kernels::Convert{on_cpu, from, false}, {});
    CudaDevice::check(cudaStreamSynchronize(cudaStreamLegacy), "cudaStreamSynchronize");
    if (std::memcmp(on_gpu.data, on_cpu.data, on_cpu.bytes()) == 0) return std::size_t{0};
    std::size_t mismatch_count = 0;
    for (std::size_t index = 0; index < from.count; ++index) {
      const float actual = on_gpu.as<To>()[index], reference = on_cpu.as<To>()[index];
      const bool is_equal =
          std::isnan(reference) ? std::isnan(actual) : detail::bits_of(actual) == detail::bits_of(reference);
      mismatch_count += is_equal ? 0 : 1;
    }
    return mismatch_count;
  };
  for (std::uint64_t first = 0; first < std::uint64_t{1} << 32; first += kChunk) {
    std::iota(reinterpret_cast<std::uint32_t*>(source.data()), reinterpret_cast<std::uint32_t*>(source.data()) + kChunk,
              static_cast<std::uint32_t>(first));
    CHECK(count_mismatches(std::type_identity<BFloat16>{}, {source.data(), kChunk, Format::Fp32}) == 0);
    CHECK(count_mismatches(std::type_identity<Float16>{}, {source.data(), kChunk, Format::Fp32}) == 0);
  }
  // The last chunk's lower halves have every 16-bit pattern. A shift by one element moves them to the odd indices.
  for (int shift = 0; shift < 2; ++shift) {
    for (const Format format : {Format::Bf16, Format::Fp16})
      CHECK(count_mismatches(std::type_identity<float>{}, {source.data(), kChunk, format}) == 0);
    std::memmove(source.data() + 2, source.data(), 2 * kChunk);
  }
}

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  constexpr int kSkipped = 77;
  try {
    const CudaDevice device;
  } catch (const DeviceError& error) {
    std::printf("skipped, so this has only been compiled: %s\n", error.what());
    return kSkipped;
  }
  return doctest::Context(argc, argv).run();
}
