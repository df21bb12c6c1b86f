// The index logic of the CUDA kernels, run on the host against the CPU's kernels.
#include <random>

#include <sys/mman.h>

#include <shardopt/device/host_device.hpp>
#include <shardopt/kernels/cuda/grid_choice.hpp>

#include "support/checks.hpp"
#include "support/host_grid.hpp"

using namespace testing;
using namespace shardopt::kernels;

namespace {

constexpr std::size_t kSpan = std::size_t{40} * 1024;

struct alignas(kAlignment) Storage {
  std::array<std::byte, 3 * kSpan * sizeof(float)> bytes;
  bool operator==(const Storage&) const = default;
};

/// Random values everywhere, so that touching the padding shows.
class Array {
 public:
  Array(Format format, std::mt19937& random) : format_(format) {
    std::uniform_real_distribution<float> exponent(-12, 4);
    elements().visit([&]<class T>(std::span<T> values) {
      for (T& value : values) value = T(std::exp2(exponent(random)));
    });
  }

  [[nodiscard]] Elements elements() { return {memory_[0].bytes.data(), 3 * kSpan, format_}; }
  [[nodiscard]] float* floats() { return elements().as<float>(); }
  bool operator==(const Array&) const = default;

 private:
  std::vector<Storage> memory_{1};
  Format format_;
};

/// Short and long slices, with and without gaps.
std::vector<Slice> random_slices(std::mt19937& random) {
  std::vector<Slice> slices;
  for (std::size_t offset = random() % 2 * kGranule;;) {
    const std::size_t count = 1 + random() % (random() % 8 == 0 ? 9000 : 70);
    if (offset + count > kSpan) return slices;
    slices.push_back({offset, count, slices.size(), random() % 5 != 0, static_cast<std::uint32_t>(random())});
    offset = detail::round_up(offset + count, kGranule) + (random() % 4 == 0 ? kGranule : 0);
  }
}

Slices table_of(const std::vector<Slice>& slices) {
  return {slices.data(), slices.size(), slices.back().offset + slices.back().count};
}

}  // namespace

TEST_CASE("the reduction's threads give the CPU's sums and norm, with any number of blocks") {
  HostDevice cpu({.threads = 1});
  std::mt19937 random;
  for (std::size_t round = 0; round < 24; ++round) {
    CAPTURE(round);
    const std::vector<Slice> slices = random_slices(random);
    Array pieces(kFormats[round % 3], random), expected(Format::Fp32, random);
    Array found = expected;
    if (round % 5 == 4)
      pieces.elements().visit([&]<class T>(std::span<T> all) { all[slices[1].offset] = T(HUGE_VALF); });
    ExactSum expected_squares{}, found_squares{};
    const auto kernel = [&](Array& shard, ExactSum& squares) {
      return Reduce{.slices = table_of(slices),
                    .pieces = {pieces.elements().data, pieces.elements().bytes() / 3},
                    .piece_count = round % 4,
                    .format = pieces.elements().format,
                    .shard = round % 7 == 6 ? nullptr : shard.floats(),
                    .accumulate = round / 4 % 2 == 1,
                    .squares = &squares};
    };
    cpu.launch(kernel(expected, expected_squares), {});
    GridsFor<Reduce>::visit_chosen(kernel(found, found_squares), [&](const auto& grid) {
      run_grid_on_host(grid, round % 2 == 0 ? grid.blocks() : 3);
    });
    CHECK((found == expected));
    CHECK(std::ranges::equal(found_squares.bins, expected_squares.bins));
  }
}

TEST_CASE("the reduction's threads stop at the extent of a slice that goes on") {
  const Slice slice{0, kSpan, 0};
  const Values piece(kSpan, 1);
  Values shard(kSpan, 0);
  ExactSum squares{};
  const ReduceGrid<Format::Fp32> grid{{.slices = {&slice, 1, kGranule},
                                       .pieces = {elements_of(piece.data(), kSpan).data},
                                       .piece_count = 1,
                                       .shard = shard.data(),
                                       .squares = &squares}};
  run_grid_on_host(grid, grid.blocks());
  CHECK(std::ranges::count(shard, 1.0F) == kGranule);
  CHECK(squares.value() == kGranule);
}

TEST_CASE("the update's threads give the CPU's state and weights, and leave idle tensors alone") {
  HostDevice cpu({.threads = 1});
  std::mt19937 random;
  for (std::size_t round = 0; round < std::size_t{3} * 4 * 3; ++round) {
    const bool is_compact = round / 3 % 4 == 3;
    const bool has_weights = round / 12 > 0, writes_idle_weights = round / 12 == 2;
    CAPTURE(round);
    const std::vector<Slice> slices = random_slices(random);
    std::vector<TensorRecord> records;
    std::vector<Adam> rules;
    for (const Slice& slice : slices) {
      records.push_back({.steps = slice.tensor, .active = random() % 5 != 0});
      rules.push_back(Adam::for_step({.lr = 0.1, .weight_decay = 0.1}, 1 + slice.tensor));
    }
    const Decision decision{.gradient_factor = 0.3F};
    Array gradient(kFormats[round % 3], random);
    const Format kept = is_compact ? Format::Bf16 : Format::Fp32;
    std::array expected{Array(kept, random), Array(is_compact ? kept : kFormats[round / 3 % 4], random),
                        Array(Format::Bf16, random)};
    std::array found = expected;
    const auto kernel = [&](std::array<Array, 3>& arrays) {
      auto& [state, weights, lower_halves] = arrays;
      return Update{.slices = table_of(slices),
                    .gradient = gradient.elements(),
                    .masters = {state.elements().data, is_compact ? lower_halves.elements().as<BFloat16>() : nullptr},
                    .moments = {state.elements().slice(kSpan, 0).data, kSpan, kept},
                    .weights = has_weights ? weights.elements() : Elements{},
                    .decision = &decision,
                    .tensors = records.data(),
                    .coefficients = rules.data(),
                    .writes_idle_weights = writes_idle_weights};
    };
    cpu.launch<Adam>(kernel(expected), {});
    CHECK((found != expected));
    GridsFor<Update, Adam>::visit_chosen(kernel(found),
                                         [](const auto& grid) { run_grid_on_host(grid, grid.blocks()); });
    CHECK((found == expected));
  }
}

TEST_CASE("a conversion's threads take any length and alignment") {
  HostDevice cpu({.threads = 1});
  std::mt19937 random;
  for (std::size_t round = 0; round < 18; ++round) {
    Array from(kFormats[round % 3], random), expected(kFormats[round / 3 % 3], random);
    Array found = expected;
    for (const std::size_t count : {0U, 1U, 2047U, 2048U, 2049U, 7001U}) {
      for (const std::size_t offset : {0U, 1U, 8U}) {
        const auto kernel = [&](Array& to) {
          return Convert{to.elements().slice(0, count), from.elements().slice(offset, count), round >= 9};
        };
        cpu.launch(kernel(expected), {});
        const ConvertGrid grid{kernel(found)};
        run_grid_on_host(grid, grid.blocks());
        CHECK((found == expected));
      }
    }
  }
}

TEST_CASE("threads reach elements past 2^32") {
  constexpr std::size_t kCount = (std::size_t{1} << 32) + 17;
  constexpr std::size_t kStride = detail::round_up(kCount, kGranule);
  constexpr std::size_t kBytes = 4 * kStride * sizeof(float);  // of which only a few pages are touched
  void* mapped = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  REQUIRE(mapped != MAP_FAILED);
  auto* const gradient = static_cast<float*>(mapped);
  float* const master = gradient + kStride;
  const Slice slice{0, kCount, 0};
  const Decision decision{.gradient_factor = 1};
  const TensorRecord record{.active = true};
  const Adam rule = Adam::for_step({.lr = 0.5}, 1);
  ExactSum squares{};
  const ReduceGrid<Format::Fp32> reduce{
      {.slices = {&slice, 1, kCount}, .shard = gradient, .accumulate = true, .squares = &squares}};
  const UpdateGrid<Adam, RunTimeFormats> update{{{&slice, 1, kCount},
                                                 elements_of(gradient, kCount),
                                                 {elements_of(master, 0).data},
                                                 {elements_of(master + kStride, 0).data, kStride},
                                                 {},
                                                 &decision,
                                                 &record,
                                                 &rule}};
  for (const std::size_t index : {(std::size_t{1} << 31) - 1, std::size_t{1} << 31, kCount - 1}) {
    gradient[index] = 2;
    run_block_on_host(reduce, index / decltype(reduce)::kTileElements, kCount);
    run_block_on_host(update, index / decltype(update)::kTileElements, update.blocks());
    CHECK(master[index] == doctest::Approx(-0.5));
  }
  CHECK(squares.value() == 12);
  munmap(mapped, kBytes);
}
