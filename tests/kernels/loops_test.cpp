#include <cstring>
#include <random>

#include <shardopt/kernels/cpu/loops.hpp>
#include <shardopt/kernels/cpu/uncached.hpp>

#include "support/checks.hpp"

using namespace testing;
using namespace shardopt::kernels;

namespace {

constexpr std::size_t kLongest = 257;
constexpr std::size_t kRoom = kLongest + 32;  // for the offset and for guards
constexpr std::byte kGuard{0x5A};

using Bytes = std::vector<std::byte>;

/// Ordinary values mixed with rounding ties, subnormals and, if wanted, infinities and NaN.
Values awkward_values(unsigned seed, bool finite) {
  const Values special{0.0F,     -0.0F,         1 + 0x1p-8F, 1 + 0x3p-8F, 1 + 0x1p-11F, 1 + 0x3p-11F, 0x1p-25F,
                       0x3p-25F, 0x1.0002p-25F, 0x1p-130F,   -0x1p-149F,  0x1p-64F,     65504.0F};
  const Values spoiled{HUGE_VALF, -HUGE_VALF, NAN, detail::float_from(0x7F80'0001), detail::float_from(~0U), 65520.0F};
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  Values values(kLongest);
  for (float& value : values) {
    value = random() % 3 == 0 ? special[random() % special.size()] : normal(random);
    if (!finite && random() % 16 == 0) value = spoiled[random() % spoiled.size()];
  }
  return values;
}

/// Elements at an offset, with guard bytes all around.
class Guarded {
 public:
  Guarded(const Values& values, Format format, std::size_t offset, std::size_t count)
      : bytes_(kRoom * size_of(format), kGuard),
        elements_(Elements{bytes_.data(), kRoom, format}.slice(offset, count)) {
    convert_range(Isa::Scalar, {elements_, elements_of(values.data(), count), false}, 0, count);
  }

  [[nodiscard]] const Elements& elements() const { return elements_; }
  [[nodiscard]] float* floats() const { return elements_.as<float>(); }

  /// The elements' bits. Which NaN an operation yields is up to the processor, so `any_nan` makes them all one.
  [[nodiscard]] std::vector<std::uint32_t> bits(bool any_nan) const {
    const auto guards = [](const std::byte* begin, const std::byte* end) {
      return std::count(begin, end, kGuard) == end - begin;
    };
    CHECK((guards(bytes_.data(), elements_.data) && guards(elements_.data + elements_.bytes(), &bytes_.back() + 1)));
    std::vector<std::uint32_t> result;
    visit_format(elements_.format, [&]<class T>(std::type_identity<T>) {
      for (const T element : std::span(elements_.as<T>(), elements_.count)) {
        std::uint32_t raw = 0;
        std::memcpy(&raw, &element, sizeof element);
        result.push_back(any_nan && std::isnan(static_cast<float>(element)) ? ~0U : raw);
      }
    });
    return result;
  }

 private:
  Bytes bytes_;
  Elements elements_;
};

struct Run {
  Isa isa;
  Format format;
  std::size_t offset, count;
};
using Outputs = std::vector<std::vector<std::uint32_t>>;

Outputs run_update(const Run& run) {
  static const std::array kInputs{awkward_values(1, true), awkward_values(2, false), awkward_values(3, true)};
  const Values zeros(kLongest);
  const Guarded master(kInputs[0], Format::Fp32, run.offset, run.count);
  const Guarded narrow(zeros, run.format, run.offset, run.count);
  const Guarded first(zeros, Format::Fp32, run.offset, run.count);
  Values moments(2 * kRoom, 7);  // 7 is their guard
  for (const std::size_t start : {run.offset, kRoom + run.offset}) std::fill_n(&moments[start], run.count, 0.0F);
  const Slice slice{0, run.count, 0};
  const Decision decision{.gradient_factor = 0.37F};
  const TensorRecord record{.active = true};
  for (std::uint64_t step = 1; step <= 3; ++step) {
    const Guarded gradient(kInputs[step - 1], Format::Fp32, run.offset, run.count);
    const Adam rule = Adam::for_step({.weight_decay = 0.1, .decay = step == 3 ? Decay::L2 : Decay::Decoupled}, step);
    const Elements weights = run.format == Format::Fp32 ? Elements{} : narrow.elements();
    update_range<Adam>(run.isa,
                       {{&slice, 1, run.count},
                        gradient.elements(),
                        {master.elements().data},
                        {elements_of(&moments[run.offset], 0).data, kRoom},
                        weights,
                        &decision,
                        &record,
                        &rule},
                       0, run.count);
  }
  CHECK(static_cast<std::size_t>(std::count(moments.begin(), moments.end(), 7.0F)) == 2 * (kRoom - run.count));
  CHECK(std::none_of(moments.begin(), moments.end(), [](float m) { return std::fpclassify(m) == FP_SUBNORMAL; }));
  Outputs outputs{master.bits(true), narrow.bits(true)};
  for (const std::size_t start : {run.offset, kRoom + run.offset}) {
    std::copy_n(&moments[start], run.count, first.floats());
    outputs.push_back(first.bits(true));
  }
  return outputs;
}

// The format is the gradient's.
Outputs run_compact_update(const Run& run) {
  static const std::array kInputs{awkward_values(8, false), awkward_values(9, true), awkward_values(10, true)};
  const auto zeros = [&](Format format) { return Guarded(Values(kLongest), format, run.offset, run.count); };
  const Guarded upper = zeros(Format::Bf16), lower = zeros(Format::Bf16), copy = zeros(Format::Bf16),
                joined = zeros(Format::Fp32);
  std::vector<BFloat16> moments(2 * kRoom, BFloat16(0));
  const Masters masters{upper.elements().data, lower.elements().as<BFloat16>()};
  apply_to_range(run.isa, SplitElements{masters, elements_of(kInputs[0].data(), run.count)}, 0, run.count);
  Outputs outputs{upper.bits(false), lower.bits(false)};
  apply_to_range(run.isa, SplitElements{masters, elements_of(kInputs[1].data(), run.count)}, 0, run.count);

  const Slice slice{.offset = 0, .count = run.count, .tensor = 0, .noise_origin = ~0U - 100};
  const Decision decision{.gradient_factor = 0.37F};
  for (std::uint64_t step = 1; step <= 2; ++step) {
    const Guarded gradient(kInputs[step], run.format, run.offset, run.count);
    const TensorRecord record{.steps = step, .active = true};
    const Adam rule = Adam::for_step({.weight_decay = 0.1}, step);
    update_range<Adam>(run.isa,
                       {{&slice, 1, run.count},
                        gradient.elements(),
                        masters,
                        {elements_of(&moments[run.offset], 0).data, kRoom, Format::Bf16},
                        copy.elements(),
                        &decision,
                        &record,
                        &rule},
                       0, run.count);
  }
  apply_to_range(run.isa, JoinElements{joined.floats(), masters}, 0, run.count);
  outputs.insert(outputs.end(), {upper.bits(false), lower.bits(false), joined.bits(false)});
  CHECK(copy.bits(false) == outputs[2]);
  for (const std::size_t start : {run.offset, kRoom + run.offset}) {
    std::copy_n(&moments[start], run.count, copy.elements().as<BFloat16>());
    outputs.push_back(copy.bits(false));
  }
  return outputs;
}

Outputs run_convert(const Run& run) {
  static const Values kInput = awkward_values(4, false);
  const Guarded wide(kInput, Format::Fp32, run.offset, run.count);
  const Guarded narrow(Values(kLongest), run.format, run.offset, run.count);
  Outputs outputs;
  for (const bool add : {false, true}) {
    convert_range(run.isa, {narrow.elements(), wide.elements(), add}, 0, run.count);
    convert_range(run.isa, {wide.elements(), narrow.elements(), add}, 0, run.count);
    outputs.push_back(narrow.bits(add));
    outputs.push_back(wide.bits(add));
  }
  return outputs;
}

Outputs run_reduce(const Run& run, ExactSum& squares) {
  static const std::array kInputs{awkward_values(5, true), awkward_values(6, true), awkward_values(7, true)};
  const std::array pieces{Guarded(kInputs[0], run.format, run.offset, run.count),
                          Guarded(kInputs[1], run.format, run.offset, run.count),
                          Guarded(kInputs[2], run.format, run.offset, run.count)};
  const std::array<const std::byte*, 3> table{pieces[0].elements().data, pieces[1].elements().data,
                                              pieces[2].elements().data};
  const Guarded shard(Values(kLongest, NAN), Format::Fp32, run.offset, run.count);
  const Slice slice{0, run.count, 0};
  for (const bool accumulate : {false, true}) {
    const Reduce kernel{
        {&slice, 1, run.count}, {.table = table.data()}, 3, run.format, shard.floats(), accumulate, &squares};
    reduce_range(run.isa, kernel, 0, run.count);
  }
  return {shard.bits(false)};
}

/// Each length, at every offset in turn, must give the start of what the scalar kernel gives for the longest.
void check_every_position(Isa isa, const std::function<Outputs(const Run&)>& kernel) {
  for (const Format format : kFormats) {
    const Outputs longest = kernel({Isa::Scalar, format, 0, kLongest});
    for (std::size_t count = 0; count <= kLongest; ++count) {
      Outputs expected = longest;
      for (auto& output : expected) output.resize(count);
      for (std::size_t offset = 0; offset < 16; ++offset) {
        if (kernel({isa, format, offset, count}) != expected)
          FAIL(name_of(format), ": ", count, " elements at ", offset);
      }
    }
  }
}

void check_kernels(Isa isa) {
  check_every_position(isa, run_update);
  check_every_position(isa, run_compact_update);
  check_every_position(isa, run_convert);
  check_every_position(isa, [](const Run& run) {
    ExactSum squares{}, scalar_squares{};
    run_reduce({Isa::Scalar, run.format, 0, run.count}, scalar_squares);
    Outputs outputs = run_reduce(run, squares);
    CHECK(std::memcmp(&squares, &scalar_squares, sizeof squares) == 0);
    return outputs;
  });
}

bool lacks(Isa isa) { return !CpuFeatures::detect().can_run(isa); }

}  // namespace

// Each is a suite of its own, so that the test runner reports it as skipped where the processor lacks it.
TEST_CASE("scalar results do not depend on an element's position") { check_kernels(Isa::Scalar); }
TEST_CASE("AVX2 kernels match the scalar ones" * doctest::test_suite("avx2") * doctest::skip(lacks(Isa::Avx2))) {
  check_kernels(Isa::Avx2);
}
TEST_CASE("AVX-512 kernels match the scalar ones" * doctest::test_suite("avx512") * doctest::skip(lacks(Isa::Avx512))) {
  check_kernels(Isa::Avx512);
}

TEST_CASE("NEON kernels match the scalar ones" * doctest::skip(lacks(Isa::Neon))) { check_kernels(Isa::Neon); }

TEST_CASE("the best legal instruction set is chosen from the features, and an illegal one is an error") {
  const CpuFeatures avx2{.avx2 = true, .fma = true, .f16c = true, .os_saves_ymm = true};
  const auto with = [&](bool CpuFeatures::*feature, bool value, CpuFeatures features) {
    features.*feature = value;
    return features;
  };
  const CpuFeatures unsaved = with(&CpuFeatures::avx512f, true, avx2);
  const CpuFeatures avx512 = with(&CpuFeatures::os_saves_zmm, true, unsaved);
  CHECK(CpuFeatures{}.best_isa() == Isa::Scalar);
  CHECK(with(&CpuFeatures::f16c, false, avx2).best_isa() == Isa::Scalar);
  CHECK(with(&CpuFeatures::os_saves_ymm, false, avx2).best_isa() == Isa::Scalar);
  CHECK(avx2.best_isa() == Isa::Avx2);
  CHECK(unsaved.best_isa() == Isa::Avx2);
  CHECK(CpuFeatures{.neon = true}.choose({}) == Isa::Neon);
  CHECK(!avx512.can_run(Isa::Neon));
  CHECK(avx512.choose({}) == Isa::Avx512);
  CHECK(avx512.choose(Isa::Scalar) == Isa::Scalar);
  CHECK_FAILS(ConfigError, "cannot run avx512 kernels; its best is avx2",
              static_cast<void>(unsaved.choose(Isa::Avx512)));
#if defined(__x86_64__)
  CHECK(CpuFeatures::detect().avx2 == (__builtin_cpu_supports("avx2") != 0));
  CHECK(!lacks(Isa::Avx512) == (__builtin_cpu_supports("avx512f") != 0));
#endif
}

TEST_CASE("a streaming copy moves exactly its bytes, at any alignment") {
  Bytes from(20'000);
  std::generate(from.begin(), from.end(),
                [random = std::mt19937(1)]() mutable { return static_cast<std::byte>(random()); });
  for (const std::size_t count : {1U, 16'383U, 16'384U, 16'385U, 16'447U, 19'000U}) {
    for (std::size_t offset = 0; offset <= kCacheLine; ++offset) {
      Bytes to(from.size(), kGuard), expected = to;
      std::copy_n(&from[offset % 7], count, &expected[offset]);
      streaming_copy(&to[offset], &from[offset % 7], count);
      CHECK((to == expected));
    }
  }
}

namespace {

struct CopyInPairs {
  const float* values;
  Elements copy;
  float* fold_error;

  template <Lane V>
  SHARDOPT_INLINE void run() const {
    if constexpr (V::kWidth > 1) {
      for (std::size_t at = 0; at < kGranule; at += 2 * V::kWidth) store(PairLane<V>::load(values + at), copy, at);
      *fold_error = fold(PairLane<V>::load(values)) - fold(V::load(values) + V::load(values + V::kWidth));
    }
  }
};

}  // namespace

TEST_CASE("a pair of lanes keeps its elements' order in every format, and folds as one lane would") {
  const Values values = awkward_values(3, true);
  for (const Isa isa : kIsas) {
    if (isa == Isa::Scalar || lacks(isa)) continue;
    for (const Format format : kFormats) {
      const Guarded copy(Values(kGranule), format, 1, kGranule);
      float fold_error = 1;
      run_on(isa, CopyInPairs{values.data(), copy.elements(), &fold_error});
      CHECK(copy.bits(false) == Guarded(values, format, 1, kGranule).bits(false));
      CHECK(fold_error == 0);
    }
  }
}
