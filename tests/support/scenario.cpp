#include "scenario.hpp"

#include <algorithm>
#include <cstring>
#include <limits>
#include <numeric>
#include <random>
#include <utility>

#include <doctest/doctest.h>

#include <shardopt/core/hash.hpp>

#include "reference.hpp"

namespace testing {
namespace {

enum Topic : std::uint64_t { kInitial, kPasses, kWeight, kIdle, kMissing, kGradient, kOrder };

/// A stream of numbers that depends only on what it is about.
class Draw {
 public:
  Draw(const Scenario& scenario, std::initializer_list<std::uint64_t> about)
      : random_(
            static_cast<unsigned>(std::accumulate(about.begin(), about.end(), scenario.seed, detail::extend_hash))) {}

  std::size_t below(std::size_t limit) { return random_() / 16 % limit; }
  float between(float low, float high) { return low + (high - low) * static_cast<float>(below(1 << 24)) * 0x1p-24F; }
  std::minstd_rand& engine() { return random_; }

 private:
  std::minstd_rand random_;
};

struct Place {
  std::size_t step, pass, rank;
};

Model random_model(std::uint64_t seed) {
  std::mt19937_64 random(seed);
  const auto one_in = [&](std::uint64_t odds) { return random() % odds == 0; };
  const std::size_t units = 4 + random() % 5;
  Model model;
  for (std::size_t left = 10 + random() % 10; left > 0; --left) {
    const std::vector<Shape> shapes{{},
                                    {0},
                                    {1},
                                    {1 + random() % 70},
                                    {32, 1 + random() % 9},
                                    {1 + random() % 40, 23},
                                    {1 + random() % 40, 19},
                                    {300 + random() % 900}};
    model.add({.name = "t" + std::to_string(left),
               .shape = shapes[random() % shapes.size()],
               .unit = random() % units,
               .group = random() % 3,
               .frozen = one_in(7),
               .keep_fp32 = one_in(6),
               .contributions = one_in(5) ? 2U : 1U});
  }
  if (one_in(2)) model.keep_resident(random() % model.unit_count());
  return model;
}

Format format_of(const TensorSpec& spec, Format format) { return spec.keep_fp32 ? Format::Fp32 : format; }

Fill initial_values(const Scenario& scenario) {
  return [&](TensorId tensor, std::size_t index) {
    return Draw(scenario, {kInitial, tensor.index, index}).between(-1, 1);
  };
}

std::size_t pass_count(const Scenario& scenario, std::size_t step, std::size_t rank) {
  if (scenario.passes) return *scenario.passes;
  if (scenario.options.schedule == Schedule::EveryPass) return 1 + Draw(scenario, {kPasses, step}).below(3);
  return (rank == 0 ? 1 : 0) + Draw(scenario, {kPasses, step, rank}).below(3);
}

double weight_of(const Scenario& scenario, Place at) {
  return 0.5 * static_cast<double>(1 + Draw(scenario, {kWeight, at.step, at.pass, at.rank}).below(4));
}

AdamOptions options_at(const Scenario& scenario, std::size_t step) {
  AdamOptions options = scenario.options;
  for (Adam::Group& group : options.groups) group.lr /= static_cast<double>(1 + step);
  return options;
}

// Exact in the tensor's format, also when halved or multiplied by the loss scale.
std::optional<Values> gradient_of(const Scenario& scenario, Format format, Place at, TensorId tensor) {
  const TensorSpec& spec = scenario.model[tensor];
  if (spec.frozen) return std::nullopt;
  const bool overflows =
      scenario.overflow_step == at.step && at.pass == (pass_count(scenario, at.step, 0) - 1) / 2 && at.rank == 0;
  const bool is_required = scenario.has_gradient_in_every_step && tensor.index == 0 && at.pass == 0 && at.rank == 0;
  if (!overflows && !is_required &&
      (Draw(scenario, {kIdle, at.step, tensor.index}).below(6) == 0 ||
       Draw(scenario, {kMissing, at.step, at.pass, at.rank, tensor.index}).below(5) == 0)) {
    return std::nullopt;
  }
  Draw draw(scenario, {kGradient, at.step, at.pass, at.rank, tensor.index});
  Values gradient(scenario.model.elements(tensor));
  // One sign for each element throughout: Adam would magnify the rounding of a sum that nearly cancels.
  for (std::size_t index = 0; index < gradient.size(); ++index) {
    const float magnitude = std::ldexp(draw.between(1, 2), -static_cast<int>(draw.below(12)));
    gradient[index] = round_to(format_of(spec, format), index % 3 == 0 ? -magnitude : magnitude);
  }
  if (overflows && gradient.size() > 100) gradient.back() = std::numeric_limits<float>::infinity();
  return gradient;
}

class Player {
 public:
  Player(const Scenario& scenario, Rank& rank, Stage stage, Format format, const Delivery& delivery, Offload offload)
      : scenario_(scenario),
        model_(scenario.model),
        rank_(static_cast<std::size_t>(rank.rank())),
        stage_(stage),
        format_(format),
        delivery_(delivery),
        optimizer_(
            rank.construct(model_, scenario.options,
                           {stage, scenario.is_compact ? Bf16Compact::kFormats : Formats{format, format}, offload})) {}

  Trajectory play() {
    Trajectory result;
    std::vector<Later<StepResult>> steps;
    optimizer_->initialize(initial_values(scenario_));
    for (std::size_t step = 0; step < Scenario::kSteps; ++step) {
      forward();
      const std::size_t passes = pass_count(scenario_, step, rank_);
      for (std::size_t pass = 0; pass < passes; ++pass) backward({step, pass, rank_}, pass + 1 == passes);
      if (step == 1 && delivery_.peeks) result.gradients = read_all(Field::Gradient);
      const AdamOptions options = options_at(scenario_, step);
      for (GroupId group = 0; group < options.groups.size(); ++group)
        optimizer_->set_group(group, options.groups[group]);
      steps.push_back(optimizer_->start_step({.overlap = (scenario_.seed + step) % 2 == 0}));
    }
    forward();
    for (const auto& step : steps) result.steps.push_back(step());
    for (const auto& weights : weights_seen_) result.weights_seen.push_back(weights());
    result.masters = read_all(Field::Master);
    result.first_moments = read_all(Field::FirstMoment);
    result.second_moments = read_all(Field::SecondMoment);
    for (const TensorSpec& spec : model_.tensors()) result.tensor_steps.push_back(optimizer_->steps(spec.name));
    return result;
  }

 private:
  [[nodiscard]] std::vector<TensorId> tensors_of(std::optional<UnitId> unit) const {
    std::vector<TensorId> tensors;
    for (std::size_t index = 0; index < model_.tensors().size(); ++index) {
      if (!unit || model_.tensors()[index].unit == unit) tensors.push_back({index});
    }
    return tensors;
  }

  std::vector<Values> read_all(Field field) {
    std::vector<Values> all;
    for (const TensorSpec& spec : model_.tensors()) {
      all.push_back(spec.frozen && field != Field::Master ? Values{} : optimizer_->read(spec.name, field));
    }
    return all;
  }

  void forward() {
    const std::size_t first = weights_seen_.size();
    weights_seen_.resize(first + model_.tensors().size());
    for (UnitId unit = 0; unit < model_.unit_count(); ++unit) {
      const auto lease = optimizer_->weights(unit);
      for (const TensorId tensor : tensors_of(unit)) weights_seen_[first + tensor.index] = lease->read(tensor);
    }
  }

  void backward(Place at, bool is_last) {
    const auto pass =
        optimizer_->begin_backward({.weight = weight_of(scenario_, at), .last = is_last && delivery_.flags_last});
    if (delivery_.shuffles) {
      std::vector<TensorId> tensors = tensors_of(std::nullopt);
      std::shuffle(tensors.begin(), tensors.end(), Draw(scenario_, {kOrder, at.step, at.pass, at.rank}).engine());
      for (const TensorId tensor : tensors) deliver(*pass, at, tensor);
    } else {
      for (UnitId unit = model_.unit_count(); unit-- > 0;) {
        const auto lease = stage_ == Stage::Three ? optimizer_->weights(unit) : nullptr;
        for (const TensorId tensor : tensors_of(unit)) deliver(*pass, at, tensor);
        pass->done(unit);
      }
    }
    pass->finish();
  }

  void deliver(Pass& pass, Place at, TensorId tensor) {
    std::optional<Values> gradient = gradient_of(scenario_, format_, at, tensor);
    if (!gradient) return;
    if (!delivery_.pushes)
      return pass.write(tensor, *gradient, at.step % 2 == 0 ? Contents::Zeros : Contents::Unspecified);
    const std::uint32_t contributions = model_[tensor].contributions;
    for (float& value : *gradient) value /= static_cast<float>(contributions);
    for (std::uint32_t left = contributions; left > 0; --left) pass.push(tensor, *gradient);
  }

  const Scenario& scenario_;
  const Model& model_;
  std::size_t rank_;
  Stage stage_;
  Format format_;
  Delivery delivery_;
  std::unique_ptr<Optimizer> optimizer_;
  std::vector<Later<Values>> weights_seen_;
};

std::vector<std::optional<Doubles>> mean_gradients(const Scenario& scenario, const Setup& setup, std::size_t step) {
  std::vector<std::optional<Doubles>> sums(scenario.model.tensors().size());
  std::vector<Place> places;
  double weight = 0;
  for (std::size_t rank = 0; std::cmp_less(rank, setup.ranks * setup.replicas); ++rank) {
    for (std::size_t pass = 0; pass < pass_count(scenario, step, rank); ++pass) {
      weight += weight_of(scenario, places.emplace_back(Place{step, pass, rank}));
    }
  }
  for (const Place& at : places) {
    for (std::size_t tensor = 0; tensor < sums.size(); ++tensor) {
      const std::optional<Values> gradient = gradient_of(scenario, setup.format, at, {tensor});
      if (!gradient) continue;
      Doubles& sum = sums[tensor] ? *sums[tensor] : sums[tensor].emplace(gradient->size());
      for (std::size_t index = 0; index < sum.size(); ++index)
        sum[index] += static_cast<double>((*gradient)[index]) / weight;
    }
  }
  return sums;
}

bool same_bits(const std::vector<Values>& a, const std::vector<Values>& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), [](const Values& x, const Values& y) {
    return x.size() == y.size() && (x.empty() || std::memcmp(x.data(), y.data(), x.size() * sizeof(float)) == 0);
  });
}

constexpr double kTolerance = 2e-6;

void check_final_state(const Scenario& scenario, const Setup& setup, const Trajectory& found,
                       const Reference& reference) {
  const std::size_t tensors = reference.tensors.size();
  for (std::size_t index = 0; index < tensors; ++index) {
    const TensorSpec& spec = scenario.model.tensors()[index];
    const Reference::Tensor& expected = reference.tensors[index];
    INFO("tensor ", spec.name);
    Values narrowed = spec.frozen ? Values(expected.weights.begin(), expected.weights.end()) : found.masters[index];
    for (float& value : narrowed) value = round_to(format_of(spec, setup.format), value);
    CHECK(found.weights_seen[Scenario::kSteps * tensors + index] == narrowed);
    CHECK(found.tensor_steps[index] == expected.steps);
    if (spec.frozen) {
      CHECK(found.masters[index] == narrowed);
      continue;
    }
    CHECK(relative_error(found.masters[index], expected.weights) < kTolerance);
    CHECK(relative_error(found.first_moments[index], expected.first_moment) < kTolerance);
    CHECK(relative_error(found.second_moments[index], expected.second_moment) < kTolerance);
  }
}

}  // namespace

Scenario::Scenario(std::uint64_t scenario_seed) : Scenario(scenario_seed, random_model(scenario_seed)) {}

Scenario::Scenario(std::uint64_t scenario_seed, Model given_model)
    : seed(scenario_seed),
      model(std::move(given_model)),
      options{
          .groups = {{.lr = 0.01, .weight_decay = 0.1},
                     {.lr = 0.02, .beta1 = 0.8, .beta2 = 0.95, .eps = 1e-3, .weight_decay = 1e-5, .decay = Decay::L2},
                     {.lr = 0.005, .beta1 = 0}},
          .max_gradient_norm = seed % 3 == 0 ? std::nullopt : std::optional(seed % 3 == 1 ? 1.0 : 1000.0),
          .loss_scaling = {.initial = 256, .growth_interval = 2, .hysteresis = 1},
          .bucket_elements = 128U << seed % 4} {}

float round_to(Format format, float value) {
  visit_format(format, [&]<class T>(std::type_identity<T>) { value = T(value); });
  return value;
}

bool Trajectory::is_identical_to(const Trajectory& other) const {
  return steps == other.steps && tensor_steps == other.tensor_steps && same_bits(weights_seen, other.weights_seen) &&
         same_bits(masters, other.masters) && same_bits(first_moments, other.first_moments) &&
         same_bits(second_moments, other.second_moments) &&
         (gradients.empty() || other.gradients.empty() || same_bits(gradients, other.gradients));
}

Trajectory play(const Scenario& scenario, Rank& rank, Stage stage, Format format, const Delivery& delivery,
                Offload offload) {
  return Player(scenario, rank, stage, format, delivery, offload).play();
}

Trajectory play(const Scenario& scenario, const Setup& setup, const Delivery& delivery) {
  std::vector<Trajectory> by_rank(static_cast<std::size_t>(setup.ranks * setup.replicas));
  run(setup, [&](Rank& rank) {
    by_rank[static_cast<std::size_t>(rank.rank())] =
        play(scenario, rank, setup.stage, setup.format, delivery, setup.offload);
  });
  for (const Trajectory& other : by_rank) CHECK(other.is_identical_to(by_rank[0]));
  return by_rank[0];
}

void check_against_reference(const Scenario& scenario, const Setup& setup, const Trajectory& trajectory) {
  Reference reference(scenario.model, initial_values(scenario));
  for (std::size_t step = 0; step < Scenario::kSteps; ++step) {
    INFO("step ", step);
    CHECK(trajectory.steps[step].outcome == (scenario.overflow_step == step ? Outcome::NonFinite : Outcome::Applied));
    if (scenario.overflow_step == step) continue;
    const auto gradients = mean_gradients(scenario, setup, step);
    for (std::size_t tensor = 0; step == 1 && tensor < trajectory.gradients.size(); ++tensor) {
      const Values& found = trajectory.gradients[tensor];
      CHECK(relative_error(found, gradients[tensor].value_or(Doubles(found.size()))) < kTolerance);
    }
    const double norm = reference.step(gradients, options_at(scenario, step));
    CHECK(std::abs(trajectory.steps[step].norm - norm) <= kTolerance * norm);
  }
  check_final_state(scenario, setup, trajectory, reference);
}

}  // namespace testing
