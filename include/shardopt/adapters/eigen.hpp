#pragma once

#include <concepts>
#include <type_traits>

#include <Eigen/Core>

#include <shardopt/backward_pass.hpp>
#include <shardopt/weight_lease.hpp>

namespace shardopt {

template <class Scalar>
concept EigenScalar =
    std::same_as<Scalar, float> || std::same_as<Scalar, Eigen::bfloat16> || std::same_as<Scalar, Eigen::half>;

/// `Scalar` is const for weights.
template <class Scalar>
using EigenView =
    Eigen::Map<std::conditional_t<
                   std::is_const_v<Scalar>,
                   const Eigen::Matrix<std::remove_const_t<Scalar>, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>,
                   Eigen::Matrix<std::remove_const_t<Scalar>, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>>,
               Eigen::Aligned64>;

namespace detail {

template <class Scalar, class Tensors>
EigenView<Scalar> eigen_view(const Tensors& tensors, TensorKey tensor) {
  using Plain = std::remove_const_t<Scalar>;
  using Own = std::conditional_t<std::same_as<Plain, float>, float,
                                 std::conditional_t<std::same_as<Plain, Eigen::half>, Float16, BFloat16>>;
  const auto values = tensors.template as<Own>(tensor);
  const Shape& shape = tensors.model()[tensor.in(tensors.model())].shape;
  const auto columns = static_cast<Eigen::Index>(shape.empty() ? 1 : shape.back());
  Eigen::Index rows = 1;
  for (std::size_t axis = 0; axis + 1 < shape.size(); ++axis) rows *= static_cast<Eigen::Index>(shape[axis]);
  return {reinterpret_cast<Scalar*>(values.data()), rows, columns};
}

}  // namespace detail

/// A tensor in host memory as a row-major matrix. Its last axis is the columns, so a vector is one row.
template <EigenScalar Scalar, class Weight>
EigenView<const Scalar> as_eigen(const WeightLease<Weight>& lease, TensorKey tensor) {
  return detail::eigen_view<const Scalar>(lease, tensor);
}

// The view would outlive the lease: keep the lease in a variable.
template <EigenScalar Scalar, class Weight>
void as_eigen(const WeightLease<Weight>&&, TensorKey) = delete;

template <EigenScalar Scalar, class Gradient>
EigenView<Scalar> as_eigen(const UnitGradients<Gradient>& gradients, TensorKey tensor) {
  return detail::eigen_view<Scalar>(gradients, tensor);
}

}  // namespace shardopt
