// Each CPU kernel by instruction set and format, in cache and in memory, beside a plain copy.
// `--turns KERNEL ELEMENTS` times one kernel on request instead.
#include <array>
#include <cstddef>
#include <cstdlib>
#include <functional>
#include <iostream>
#include <string>
#include <string_view>
#include <vector>

#include <benchmark/benchmark.h>

#include <shardopt/device/host_device.hpp>

#include "timing.hpp"

namespace {

using namespace shardopt;

/// Elements from the device's own allocator, all set to one small value.
class Array {
 public:
  Array(HostDevice& device, std::size_t count, Format format = Format::Fp32)
      : device_(device),
        elements_{static_cast<std::byte*>(device.allocate(count * size_of(format), Memory::Device)), count, format} {
    visit_format(format, [&]<class T>(std::type_identity<T>) { std::fill_n(elements_.as<T>(), count, T(1e-3F)); });
  }
  Array(const Array&) = delete;
  Array& operator=(const Array&) = delete;
  ~Array() { device_.deallocate(elements_.data, elements_.bytes(), Memory::Device); }

  const Elements* operator->() const { return &elements_; }
  const Elements& operator*() const { return elements_; }

 private:
  HostDevice& device_;
  Elements elements_;
};

/// Is given the bytes that a launch moves, and the launch.
using Timer = std::function<void(std::size_t, const std::function<void()>&)>;

struct Case {
  Timer timer;
  HostDevice device;
  Format format;
  std::size_t count;
  kernels::Slice slice{.offset = 0, .count = count, .tensor = 0};
  kernels::Slices slices{.data = &slice, .count = 1, .extent = count};

  void time(std::size_t bytes_per_element, const std::function<void()>& launch) const {
    timer(count * bytes_per_element, launch);
  }
};

void reduce(Case& c, bool accumulate) {
  const Array pieces(c.device, 2 * c.count, c.format);
  const Array shard(c.device, c.count);
  kernels::ExactSum squares{};
  const kernels::Reduce kernel{.slices = c.slices,
                               .pieces = {.first = pieces->data, .stride = pieces->bytes() / 2},
                               .piece_count = 2,
                               .format = c.format,
                               .shard = shard->as<float>(),
                               .accumulate = accumulate,
                               .squares = &squares};
  c.time(2 * size_of(c.format) + (accumulate ? 8 : 4), [&] { c.device.launch(kernel, {}); });
}

void update(Case& c, const kernels::Masters& masters, const kernels::Moments& moments, Elements weights,
            std::size_t bytes) {
  const Array gradient(c.device, c.count, moments.format);
  const kernels::Decision decision{.gradient_factor = 1};
  const kernels::TensorRecord record{.active = true};
  const Adam rule = Adam::for_step({.weight_decay = 0.01}, 1);
  const kernels::Update kernel{c.slices, *gradient, masters, moments, weights, &decision, &record, &rule};
  c.time(bytes, [&] { c.device.launch<Adam>(kernel, {}); });
}

void update_wide(Case& c) {
  const bool narrows = c.format != Format::Fp32;
  const Array masters(c.device, c.count), moments(c.device, 2 * c.count),
      weights(c.device, narrows ? c.count : 1, c.format);
  update(c, {masters->data}, {moments->data, c.count}, narrows ? *weights : Elements{}, narrows ? 30 : 28);
}

// With a bf16 gradient, as a lone rank has it.
void update_compact(Case& c) {
  const Array weights(c.device, c.count, c.format), lower_halves(c.device, c.count, c.format),
      moments(c.device, 2 * c.count, c.format);
  update(c, {weights->data, lower_halves->as<BFloat16>()}, {moments->data, c.count, c.format}, {}, 18);
}

/// The limit of an fp32 update: the same loads and stores, with one addition each.
struct Touch {
  const float* gradient;
  std::array<float*, 3> state;

  template <kernels::Lane V>
  SHARDOPT_INLINE void at(std::size_t index) const {
    const V term = V::load(gradient + index);
    SHARDOPT_UNROLL
    for (float* each : state) (V::load(each + index) + term).store(each + index);
  }
};

void touch(Case& c) {
  const Array gradient(c.device, c.count), masters(c.device, c.count), moments(c.device, 2 * c.count);
  const Touch operation{gradient->as<float>(),
                        {masters->as<float>(), moments->as<float>(), moments->as<float>() + c.count}};
  const auto threads = static_cast<std::size_t>(c.device.threads());
  detail::ThreadPool pool(threads - 1);
  const std::size_t share = detail::round_up(detail::divide_up(c.count, threads), kGranule);
  c.time(28, [&] {
    pool.run(threads, [&](std::size_t part) {
      kernels::apply_to_range(c.device.isa(), operation, part * share, std::min(c.count, (part + 1) * share));
    });
  });
}

void accumulate(Case& c) {
  const Array from(c.device, c.count, c.format), to(c.device, c.count);
  c.time(size_of(c.format) + 8, [&] { c.device.launch(kernels::Convert{.to = *to, .from = *from, .add = true}, {}); });
}

void copy(Case& c) {
  const Array from(c.device, c.count), to(c.device, c.count);
  c.time(8, [&] { c.device.copy(to->data, from->data, to->bytes(), {}); });
}

void decide(benchmark::State& state) {
  const auto tensors = static_cast<std::size_t>(state.range(0));
  std::vector<kernels::Ballot> ballot(detail::divide_up(kernels::Ballot::bytes(tensors), sizeof(kernels::Ballot)));
  ballot[0].weight = 1;
  ballot[0].divisor = 1;
  for (std::size_t tensor = 0; tensor < tensors; ++tensor) ballot[0].set_has_gradient(tensor);
  kernels::Decision decision;
  std::vector<kernels::TensorRecord> records(tensors);
  std::vector<Adam> coefficients(tensors);
  const Adam::Group group;
  const kernels::Decide kernel{.ballot = ballot.data(),
                               .rules = {},
                               .commit = kernels::Commit::Step,
                               .decision = &decision,
                               .tensors = records.data(),
                               .tensor_count = tensors,
                               .groups = &group,
                               .coefficients = coefficients.data()};
  HostDevice device;
  while (state.KeepRunning()) device.launch<Adam>(kernel, {});
  state.SetItemsProcessed(state.iterations() * state.range(0));
}

struct Kernel {
  std::string name;
  void (*run)(Case&);
  std::vector<Format> formats{Format::Fp32, Format::Bf16, Format::Fp16};
};

void register_benchmark(const Kernel& kernel, Isa isa, Format format) {
  const auto run = [=](benchmark::State& state) {
    const auto timer = [&](std::size_t bytes, const std::function<void()>& launch) {
      while (state.KeepRunning()) launch();
      state.SetBytesProcessed(state.iterations() * static_cast<std::int64_t>(bytes));
    };
    Case c{timer, HostDevice({.isa = isa}), format, static_cast<std::size_t>(state.range(0))};
    kernel.run(c);
  };
  const std::string title = detail::join({kernel.name, "/", name_of(isa), "/", name_of(format)});
  benchmark::RegisterBenchmark(title.c_str(), run)->Arg(1 << 13)->Arg(100'000'000)->UseRealTime();
}

/// Times one launch for each line of input, so that a script can let several programs take turns.
void take_turns(const Kernel& kernel, std::size_t count) {
  const auto timer = [](std::size_t /*bytes*/, const std::function<void()>& launch) {
    for (std::string line; std::getline(std::cin, line);)
      std::cout << R"({"ms": )" << bench::milliseconds_of(launch) << '}' << std::endl;
  };
  Case c{timer, HostDevice(), kernel.formats[0], count};
  kernel.run(c);
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<Kernel> all{{"copy", copy, {Format::Fp32}},
                                {"reduce", [](Case& c) { reduce(c, false); }},
                                {"reduce_accumulate", [](Case& c) { reduce(c, true); }},
                                {"update", update_wide},
                                {"update_compact", update_compact, {Format::Bf16}},
                                {"touch", touch, {Format::Fp32}},
                                {"convert_add", accumulate}};
  for (const Kernel& kernel : all) {
    if (argc == 4 && std::string_view(argv[1]) == "--turns" && argv[2] == kernel.name) {
      take_turns(kernel, std::strtoull(argv[3], nullptr, 10));
      return 0;
    }
    for (const Isa isa : kIsas) {
      if (!CpuFeatures::detect().can_run(isa)) continue;
      for (const Format format : kernel.formats) register_benchmark(kernel, isa, format);
    }
  }
  benchmark::RegisterBenchmark("decide", decide)->Arg(148)->Arg(100'000)->UseRealTime();
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 1;
  benchmark::RunSpecifiedBenchmarks();
}
