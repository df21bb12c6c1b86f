// Trains with every rule and precision on the named instruction set, and prints a digest of each result. Every
// instruction set and processor must print the same.
#include <cinttypes>
#include <cstdio>
#include <random>

#include <shardopt/shardopt.hpp>

using namespace shardopt;

namespace {

/// Only from the engine's integers, since distributions differ between libraries. Some are ties, zeros or subnormal.
float awkward_value(std::minstd_rand& random) {
  const auto bits = static_cast<std::uint32_t>(random());
  const std::uint32_t exponent = bits % 16 == 0 ? bits / 16 % 70 : 100 + bits / 16 % 28;
  const std::uint32_t kept = std::array{0x807F'FFFFU, 0x807F'8000U, 0x807F'F000U, 0x8000'0000U}[random() % 4];
  return detail::float_from((static_cast<std::uint32_t>(random()) * 2'654'435'761U & kept) | exponent << 23);
}

void run_pass(AnyOptimizer& optimizer, std::minstd_rand& random, bool is_spoiled) {
  auto pass = optimizer.begin_backward();
  for (const TensorSpec& spec : optimizer.model().tensors()) {
    pass.gradients(0)[spec.name].visit([&]<class T>(std::span<T> gradient) {
      for (T& value : gradient) value = T(awkward_value(random));
      if (is_spoiled) gradient.back() = T(NAN);
    });
  }
  pass.finish();
}

std::uint64_t train(AnyOptimizer& optimizer, unsigned rank, std::size_t moments) {
  std::minstd_rand random(1 + rank);
  optimizer.initialize([&](TensorId, std::size_t, std::span<float> values) {
    for (float& value : values) value = awkward_value(random);
  });
  std::uint64_t digest = 0;
  const auto add = [&](float value) { digest = digest * 1'000'003 + detail::bits_of(value); };
  for (int step = 0; step < 4; ++step) {
    for (int micro = 0; micro < 2; ++micro) {
      run_pass(optimizer, random, step == 2);
    }
    add(static_cast<float>(optimizer.step().gradient_norm()));
  }
  if (optimizer.steps() != 3) throw std::runtime_error("one step of four should have been skipped");

  const auto weights = optimizer.weights(0);
  for (const TensorSpec& spec : optimizer.model().tensors()) {
    weights[spec.name].visit([&](auto values) { std::for_each(values.begin(), values.end(), add); });
    for (const Field field : {Field::Master, Field::FirstMoment, moments == 2 ? Field::SecondMoment : Field::Master}) {
      for (const float value : optimizer.read(spec.name, field)) add(value);
    }
  }
  return digest;
}

}  // namespace

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  const Isa isa = detail::choose_by_name("instruction set", argc > 1 ? argv[1] : "", kIsas);
  Model model;
  for (std::size_t size = 1; size < 5000; size += 1 + size / 8)
    model.add({.name = std::to_string(size), .shape = {size}});

  const auto body = [&](auto& comm) {
    for (const RuleKind rule : {RuleKind::Adam, RuleKind::Sgd, RuleKind::Lion}) {
      for (const Formats& formats : kPresetFormats) {
        AnyOptimizer optimizer({.formats = formats, .rule = rule}, model, comm,
                               {.groups = {{.weight_decay = 0.1}}, .max_gradient_norm = 1});
        const std::uint64_t digest =
            train(optimizer, static_cast<unsigned>(comm.rank()), rule == RuleKind::Adam ? 2 : 1);
        if (comm.rank() == 0)
          std::printf("%s %s %016" PRIx64 "\n", name_of(rule).data(), name_of(formats).data(), digest);
      }
    }
  };
  run_ranks(2, body, {.device = {.isa = isa}});
}
