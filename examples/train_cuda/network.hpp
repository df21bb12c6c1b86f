#pragma once

#include <cmath>
#include <cstdint>
#include <numeric>
#include <string>
#include <vector>

#include "corpus.hpp"
#include "gpu.hpp"

/// A residual MLP that guesses a byte from the few before it. Unit 0 is the embedding, and the last unit the head.
struct Architecture {
  static constexpr int kBytes = 256;
  static constexpr int kContext = 8;

  int width = 512;
  int blocks = 4;
  int batch = 512;

  [[nodiscard]] shardopt::Model model() const {
    shardopt::Model model;
    const auto add = [&](const std::string& name, int unit, int rows, int columns) {
      model.add(
          {name, {static_cast<std::size_t>(rows), static_cast<std::size_t>(columns)}, static_cast<std::size_t>(unit)});
    };
    add("embedding", 0, kContext * kBytes, width);
    for (int block = 1; block <= blocks; ++block) {
      add("up." + std::to_string(block), block, width, 4 * width);
      add("down." + std::to_string(block), block, 4 * width, width);
    }
    add("head", blocks + 1, width, kBytes);
    return model;
  }

  /// Each value depends only on its place, so the model is the same however it is split.
  static void initial_values(const shardopt::TensorSpec& spec, std::size_t first, std::span<float> values) {
    const float bound = 1 / std::sqrt(spec.unit == 0 ? kContext : static_cast<float>(spec.shape[0]));
    for (float& value : values) {
      const std::size_t bits = std::hash<std::string>{}(spec.name + "/" + std::to_string(first++));
      value = bound * (static_cast<float>(bits % 65536) / 32768 - 1);
    }
  }
};

/// The forward and backward pass of each unit, with activations of type T. Nothing here waits but `loss`.
template <class T>
class Network {
 public:
  Network(Gpu& gpu, const Architecture& shape) : gpu_(gpu), shape_(shape), model_(shape.model()) {
    for (int block = 0; block <= shape.blocks; ++block) {
      states_.push_back(gpu.allocate<T>(shape.batch, shape.width));
      hidden_.push_back(gpu.allocate<T>(shape.batch, 4 * shape.width));
    }
  }

  void start(const gpt::Batch& batch) {
    gpu_.copy(inputs_.data, batch.inputs.data(), inputs_.size());
    gpu_.copy(targets_.data, batch.targets.data(), targets_.size());
    T* one_hot = one_hot_.data;
    const gpt::Token* inputs = inputs_.data;
    gpu_.for_each(one_hot_.size(), [=] SHARDOPT_HOST_DEVICE(std::size_t index) {
      one_hot[index] = T(inputs[index / kBytes] == index % kBytes ? 1.0F : 0.0F);
    });
  }

  template <class Lease>
  void forward(shardopt::UnitId unit, const Lease& weights) {
    if (unit == 0) return gpu_.multiply(states_[0], one_hot_, view(weights, "embedding"));
    if (unit == states_.size()) return gpu_.multiply(logits_, states_.back(), view(weights, "head"));
    gpu_.multiply(hidden_[unit], states_[unit - 1], view(weights, "up", unit));
    keep_where_positive(hidden_[unit], hidden_[unit]);
    gpu_.copy(states_[unit].data, states_[unit - 1].data, states_[unit].size());
    gpu_.multiply(states_[unit], hidden_[unit], view(weights, "down", unit), 1);
  }

  /// The cross-entropy of each row, and the gradient of their mean times the scale.
  void seed_gradient(const float* loss_scale) {
    const auto rows = static_cast<std::size_t>(shape_.batch);
    const float* logits = logits_.data;
    const gpt::Token* targets = targets_.data;
    T* gradient = logit_gradient_.data;
    float* losses = losses_.data;
    gpu_.for_each(rows, [=] SHARDOPT_HOST_DEVICE(std::size_t row) {
      const float* own = logits + row * kBytes;
      const std::size_t target = targets[(row + 1) * Architecture::kContext - 1];
      float highest = own[0], sum = 0;
      for (std::size_t byte = 1; byte < kBytes; ++byte) highest = fmaxf(highest, own[byte]);
      for (std::size_t byte = 0; byte < kBytes; ++byte) sum += expf(own[byte] - highest);
      losses[row] = logf(sum) + highest - own[target];
      for (std::size_t byte = 0; byte < kBytes; ++byte) {
        const float error = expf(own[byte] - highest) / sum - (byte == target ? 1.0F : 0.0F);
        gradient[row * kBytes + byte] = T(error * *loss_scale / static_cast<float>(rows));
      }
    });
  }

  /// Overwrites all of the unit's gradients.
  template <class Lease, class Gradients>
  void backward(shardopt::UnitId unit, const Lease& weights, const Gradients& gradients) {
    if (unit == 0) return gpu_.multiply(view(gradients, "embedding"), one_hot_.transposed(), state_gradient_);
    if (unit == states_.size()) {
      gpu_.multiply(view(gradients, "head"), states_.back().transposed(), logit_gradient_);
      return gpu_.multiply(state_gradient_, logit_gradient_, view(weights, "head").transposed());
    }
    gpu_.multiply(view(gradients, "down", unit), hidden_[unit].transposed(), state_gradient_);
    gpu_.multiply(hidden_gradient_, state_gradient_, view(weights, "down", unit).transposed());
    keep_where_positive(hidden_gradient_, hidden_[unit]);
    gpu_.multiply(view(gradients, "up", unit), states_[unit - 1].transposed(), hidden_gradient_);
    gpu_.multiply(state_gradient_, hidden_gradient_, view(weights, "up", unit).transposed(), 1);
  }

  [[nodiscard]] double loss() const {
    std::vector<float> losses(losses_.size());
    gpu_.copy(losses.data(), losses_.data, losses.size());
    gpu_.wait();
    return std::accumulate(losses.begin(), losses.end(), 0.0) / shape_.batch;
  }

  // Public, as nvcc requires of a function that holds a kernel's body.
  void keep_where_positive(Matrix<T> values, Matrix<T> gates) {
    gpu_.for_each(values.size(), [=] SHARDOPT_HOST_DEVICE(std::size_t index) {
      if (gates.data[index] <= 0) values.data[index] = T(0.0F);
    });
  }

 private:
  static constexpr std::size_t kBytes = Architecture::kBytes;

  template <class Tensors>
  [[nodiscard]] auto view(const Tensors& tensors, const std::string& name, shardopt::UnitId block = 0) const {
    const shardopt::TensorId tensor = model_.find(block == 0 ? name : name + "." + std::to_string(block));
    const auto values = tensors.template as<T>(tensor);
    const shardopt::Shape& shape = model_[tensor].shape;
    return Matrix<typename decltype(values)::element_type>{values.data(), static_cast<int>(shape[0]),
                                                           static_cast<int>(shape[1])};
  }

  Gpu& gpu_;
  Architecture shape_;
  shardopt::Model model_;
  std::vector<Matrix<T>> states_, hidden_;  // after each unit, and within it
  Matrix<gpt::Token> inputs_ = gpu_.allocate<gpt::Token>(shape_.batch, Architecture::kContext);
  Matrix<gpt::Token> targets_ = gpu_.allocate<gpt::Token>(shape_.batch, Architecture::kContext);
  Matrix<T> one_hot_ = gpu_.allocate<T>(shape_.batch, Architecture::kContext* kBytes);
  Matrix<float> logits_ = gpu_.allocate<float>(shape_.batch, kBytes);
  Matrix<float> losses_ = gpu_.allocate<float>(shape_.batch, 1);
  Matrix<T> logit_gradient_ = gpu_.allocate<T>(shape_.batch, kBytes);
  Matrix<T> state_gradient_ = gpu_.allocate<T>(shape_.batch, shape_.width);
  Matrix<T> hidden_gradient_ = gpu_.allocate<T>(shape_.batch, 4 * shape_.width);
};
