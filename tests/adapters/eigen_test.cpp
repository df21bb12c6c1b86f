#include <shardopt/adapters/eigen.hpp>
#include <shardopt/shardopt.hpp>

#include "support/checks.hpp"

using namespace testing;

TEST_CASE_TEMPLATE("weights and gradients are Eigen maps", Scalar, float, Eigen::bfloat16, Eigen::half) {
  const Format format = std::same_as<Scalar, float>         ? Format::Fp32
                        : std::same_as<Scalar, Eigen::half> ? Format::Fp16
                                                            : Format::Bf16;
  Model model;
  model.add({.name = "matrix", .shape = {2, 5, 7}});
  model.add({.name = "norm", .shape = {3}, .keep_fp32 = true});
  model.add({.name = "scalar"});
  run({}, [&](Rank& rank) {
    const auto rigged = rank.construct({Stage::Three, {format, format}, Offload::None, RuleKind::Sgd}, model,
                                       {.groups = {{.lr = 1}}, .loss_scaling = {.initial = 1}});
    rigged->initialize([](TensorId, std::size_t index) { return static_cast<float>(index); });
    AnyOptimizer& optimizer = rigged->real();
    {
      const auto weights = optimizer.weights(0);
      const auto matrix = as_eigen<Scalar>(weights, "matrix");
      CHECK((matrix.rows() == 10 && matrix.cols() == 7 && static_cast<float>(matrix(3, 2)) == 23));
      CHECK(as_eigen<float>(weights, "norm") == Eigen::RowVector3f(0, 1, 2));
      CHECK(as_eigen<Scalar>(weights, "scalar").size() == 1);
      CHECK_FAILS(UsageError, "weights are fp32, but used as fp16", as_eigen<Eigen::half>(weights, "norm"));
      auto pass = optimizer.begin_backward();
      as_eigen<Scalar>(pass.gradients(0), "matrix").row(3) += matrix.row(3) * Scalar(0.5F);
      pass.finish();
    }
    optimizer.step();
    Values expected = counting(70);
    for (std::size_t index = 21; index < 28; ++index) expected[index] /= 2;
    CHECK(optimizer.read("matrix", Field::Master) == expected);
  });
}
