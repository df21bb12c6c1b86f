#pragma once

#include <cstddef>
#include <utility>

#include <shardopt/shardopt.hpp>

#include "gpt.hpp"
#include "staging.hpp"

namespace gpt {

/// Runs one rank's network on an optimizer's weights. This is the same code at every stage and precision.

class Trainer {
 public:
  Trainer(shardopt::AnyOptimizer& optimizer, const Config& config) : optimizer_(optimizer), gpt_(config) {}

  void initialize() {
    optimizer_.initialize([&](shardopt::TensorId tensor, std::size_t first, std::span<float> values) {
      gpt_.initial_values(tensor, first, values);
    });
  }

  const Gpt& forward(Batch batch) {
    gpt_.start(std::move(batch));
    for (std::size_t index = 0; index < gpt_.layers().size(); ++index) {
      const Layer& layer = gpt_.layers()[index];
      const auto lease = optimizer_.weights(layer.unit);
      gpt_.forward(index, weights_.widen(layer, lease));
    }
    return gpt_;
  }

  void backward(bool is_last) {
    auto pass = optimizer_.begin_backward({.last = is_last});
    gpt_.seed_gradient(pass.loss_scale());
    for (std::size_t index = gpt_.layers().size(); index-- > 0;) {
      const Layer& layer = gpt_.layers()[index];
      const auto lease = optimizer_.weights(layer.unit);
      const auto gradients = pass.gradients(layer.unit);
      gpt_.backward(index, weights_.widen(layer, lease), gradients_.widen(layer, gradients));
      gradients_.narrow(layer, gradients);
      if (!layer.is_tied) pass.done(layer.unit);  // the head's unit stays open until the embedding has added to it
    }
    pass.finish();
  }

 private:
  shardopt::AnyOptimizer& optimizer_;
  Gpt gpt_;
  Staging<const float> weights_{gpt_.model()};
  Staging<float> gradients_{gpt_.model()};
};

}  // namespace gpt
