#pragma once

// The differentiable pieces of a transformer. Each keeps from `forward` what its `backward` needs. A row is a token.

#include <cmath>
#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include <Eigen/Core>

#include "gpt.hpp"

namespace gpt {

using Index = Eigen::Index;
using Matrix = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

/// A tensor of the model, seen as a matrix. A vector is one row.
class Parameter {
 public:
  Parameter(shardopt::Model& model, shardopt::UnitId unit, std::string name, const shardopt::Shape& shape)
      : id_(model.add({.name = std::move(name),
                       .shape = shape,
                       .unit = unit,
                       .group = shape.size() == 2 ? kDecayed : kUndecayed})),
        rows_(shape.size() == 2 ? static_cast<Index>(shape.front()) : 1),
        columns_(static_cast<Index>(shape.back())) {}

  [[nodiscard]] shardopt::TensorId id() const { return id_; }
  [[nodiscard]] Eigen::Map<const Matrix> in(WeightTable weights) const { return {weights[id_.index], rows_, columns_}; }
  [[nodiscard]] Eigen::Map<Matrix> gradient_in(GradientTable gradients) const {
    return {gradients[id_.index], rows_, columns_};
  }

 private:
  shardopt::TensorId id_;
  Index rows_, columns_;
};

/// Replaces the first `count` entries of a row with their softmax, and the rest with zeros.
inline void softmax(Matrix& matrix, Index row, Index count) {
  auto values = matrix.row(row).head(count).array();
  values = (values - values.maxCoeff()).exp();
  values /= values.sum();
  matrix.row(row).tail(matrix.cols() - count).setZero();
}

class Linear {
 public:
  Linear(shardopt::Model& model, shardopt::UnitId unit, const std::string& name, std::size_t in, std::size_t out)
      : weight_(model, unit, name + ".weight", {in, out}), bias_(model, unit, name + ".bias", {out}) {}

  Matrix forward(Matrix x, WeightTable weights) {
    x_ = std::move(x);
    Matrix y = x_ * weight_.in(weights);
    y.rowwise() += bias_.in(weights).row(0);
    return y;
  }

  [[nodiscard]] Matrix backward(const Matrix& dy, WeightTable weights, GradientTable gradients) const {
    weight_.gradient_in(gradients).noalias() += x_.transpose() * dy;
    bias_.gradient_in(gradients) += dy.colwise().sum();
    return dy * weight_.in(weights).transpose();
  }

 private:
  Parameter weight_, bias_;
  Matrix x_;
};

class LayerNorm {
 public:
  LayerNorm(shardopt::Model& model, shardopt::UnitId unit, const std::string& name, const Config& config)
      : gain_(model, unit, name + ".weight", {config.width}),
        bias_(model, unit, name + ".bias", {config.width}),
        epsilon_(config.layer_norm_epsilon) {}

  Matrix forward(const Matrix& x, WeightTable weights) {
    normal_ = x;
    inverse_deviation_.resize(x.rows());
    Matrix y(x.rows(), x.cols());
    for (Index token = 0; token < x.rows(); ++token) {
      auto normal = normal_.row(token).array();
      normal -= normal.mean();
      inverse_deviation_[token] = 1 / std::sqrt(normal.square().mean() + epsilon_);
      normal *= inverse_deviation_[token];
      y.row(token) = normal * gain_.in(weights).row(0).array() + bias_.in(weights).row(0).array();
    }
    return y;
  }

  [[nodiscard]] Matrix backward(const Matrix& dy, WeightTable weights, GradientTable gradients) const {
    gain_.gradient_in(gradients) += dy.cwiseProduct(normal_).colwise().sum();
    bias_.gradient_in(gradients) += dy.colwise().sum();
    Matrix dx(dy.rows(), dy.cols());
    for (Index token = 0; token < dy.rows(); ++token) {
      const auto normal = normal_.row(token).array();
      auto d = dx.row(token).array();
      d = dy.row(token).array() * gain_.in(weights).row(0).array();
      d = (d - d.mean() - normal * (d * normal).mean()) * inverse_deviation_[token];
    }
    return dx;
  }

 private:
  Parameter gain_, bias_;
  float epsilon_;
  Matrix normal_;
  Eigen::VectorXf inverse_deviation_;
};

/// The tanh form that GPT-2 uses.
class Gelu {
 public:
  Matrix forward(Matrix input) {
    x_ = std::move(input);
    const auto x = x_.array();
    tanh_ = (kScale * (x + kCubic * x.cube())).tanh();
    return 0.5F * x * (1 + tanh_.array());
  }

  [[nodiscard]] Matrix backward(const Matrix& dy) const {
    const auto x = x_.array();
    const auto tanh = tanh_.array();
    return dy.array() * 0.5F * (1 + tanh + x * (1 - tanh.square()) * kScale * (1 + 3 * kCubic * x.square()));
  }

 private:
  static constexpr float kScale = 0.79788456F;  // sqrt(2 / pi)
  static constexpr float kCubic = 0.044715F;

  Matrix x_, tanh_;
};

/// Causal attention over rows of [queries, keys, values].
class Attention {
 public:
  explicit Attention(const Config& config)
      : heads_(static_cast<Index>(config.heads)), head_width_(static_cast<Index>(config.width / config.heads)) {}

  Matrix forward(Matrix qkv, Index length) {
    qkv_ = std::move(qkv);
    length_ = length;
    probabilities_.resize(static_cast<std::size_t>(qkv_.rows() / length * heads_));
    Matrix y(qkv_.rows(), heads_ * head_width_);
    for (Index head = 0; Matrix & p : probabilities_) {
      p.noalias() = scale() * part(qkv_, head, kQuery) * part(qkv_, head, kKey).transpose();
      for (Index token = 0; token < length; ++token) softmax(p, token, token + 1);
      part(y, head).noalias() = p * part(qkv_, head, kValue);
      ++head;
    }
    return y;
  }

  Matrix backward(Matrix dy) {
    Matrix dqkv(qkv_.rows(), qkv_.cols());
    Matrix dscores;
    for (Index head = 0; const Matrix& p : probabilities_) {
      part(dqkv, head, kValue).noalias() = p.transpose() * part(dy, head);
      dscores.noalias() = part(dy, head) * part(qkv_, head, kValue).transpose();
      for (Index token = 0; token < length_; ++token) {
        auto d = dscores.row(token);
        d = scale() * p.row(token).array() * (d.array() - d.dot(p.row(token)));
      }
      part(dqkv, head, kQuery).noalias() = dscores * part(qkv_, head, kKey);
      part(dqkv, head, kKey).noalias() = dscores.transpose() * part(qkv_, head, kQuery);
      ++head;
    }
    return dqkv;
  }

 private:
  enum Third : Index { kQuery, kKey, kValue };

  [[nodiscard]] float scale() const { return 1 / std::sqrt(static_cast<float>(head_width_)); }

  // `head` counts through all heads of all sequences.
  [[nodiscard]] Eigen::Block<Matrix> part(Matrix& matrix, Index head, Third third = kQuery) const {
    return matrix.block(head / heads_ * length_, (third * heads_ + head % heads_) * head_width_, length_, head_width_);
  }

  Index heads_, head_width_, length_ = 0;
  Matrix qkv_;
  std::vector<Matrix> probabilities_;
};

}  // namespace gpt
