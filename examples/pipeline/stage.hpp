#pragma once

#include <deque>
#include <span>
#include <vector>

#include "gpt.hpp"
#include "staging.hpp"

namespace pipeline {

/// One stage's layers of the GPT, as a model of their own.
class Stage {
 public:
  static constexpr const char* kTied = "wte.weight";

  Stage(const gpt::Config& config, int index, int stages, int micro_batches)
      : is_first_(index == 0), is_last_(index + 1 == stages), whole_(config) {
    while (std::ssize(networks_) < micro_batches) networks_.emplace_back(config);  // each keeps one's activations
    const std::vector<gpt::Layer>& all = whole_.layers();
    first_layer_ = is_first_ ? 0 : all.size() / 2;
    for (std::size_t layer = first_layer_; layer < (is_last_ ? all.size() : all.size() / 2); ++layer) add(all[layer]);
  }

  [[nodiscard]] bool is_first() const { return is_first_; }
  [[nodiscard]] bool is_last() const { return is_last_; }
  [[nodiscard]] const shardopt::Model& model() const { return model_; }
  [[nodiscard]] gpt::Gpt& network(int micro_batch) { return networks_[static_cast<std::size_t>(micro_batch)]; }

  void initialize(shardopt::AnyOptimizer& optimizer) const {
    optimizer.initialize([&](shardopt::TensorId tensor, std::size_t first, std::span<float> values) {
      whole_.initial_values(whole_.model().find(model_[tensor].name), first, values);
    });
  }

  void forward(gpt::Gpt& network, shardopt::AnyOptimizer& optimizer) {
    for (std::size_t index = 0; index < layers_.size(); ++index) {
      const auto lease = optimizer.weights(layers_[index].unit);
      network.forward(first_layer_ + index, weights_.widen(layers_[index], lease));
    }
  }

  void backward(gpt::Gpt& network, shardopt::AnyOptimizer& optimizer,
                shardopt::BackwardPass<shardopt::AnyElement>& pass) {
    for (std::size_t index = layers_.size(); index-- > 0;) {
      const gpt::Layer& layer = layers_[index];
      const auto lease = optimizer.weights(layer.unit);
      const auto gradients = pass.gradients(layer.unit);
      network.backward(first_layer_ + index, weights_.widen(layer, lease), gradients_.widen(layer, gradients));
      gradients_.narrow(layer, gradients);
      if (!layer.is_tied) pass.done(layer.unit);
    }
    pass.finish();
  }

 private:
  void add(gpt::Layer layer) {
    if (!(layer.is_tied && is_first_)) {
      layer.unit = model_.unit_count();
      for (const shardopt::TensorId tensor : layer.tensors) {
        shardopt::TensorSpec spec = whole_.model()[tensor];
        spec.unit = layer.unit;
        spec.counts_in_norm = !layer.is_tied;  // the first stage's copy counts
        model_.add(spec);
      }
      layer.is_tied = false;
    }
    layers_.push_back(layer);
  }

  bool is_first_, is_last_;
  gpt::Gpt whole_;
  std::deque<gpt::Gpt> networks_;
  std::size_t first_layer_ = 0;
  std::vector<gpt::Layer> layers_;  // with this model's units, and the whole model's tensors
  shardopt::Model model_;
  gpt::Staging<const float> weights_{whole_.model()};
  gpt::Staging<float> gradients_{whole_.model()};
};

}  // namespace pipeline
