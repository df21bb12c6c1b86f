#include <array>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <string>

#include <doctest/doctest.h>

#include <shardopt/adapters/shardopt_c.h>
#include <shardopt/distribution.hpp>

#include "support/temporary_folder.hpp"

#define CHECK_OK(call) CHECK_MESSAGE((call) == SHARDOPT_OK, std::string(shardopt_last_error()))
#define CHECK_STATUS(call, status, text) \
  CHECK((call) == (status));             \
  CHECK(doctest::String(shardopt_last_error()) == doctest::Contains(text))

namespace {

using Body = std::function<shardopt_status(shardopt_comm*, const shardopt_model*)>;

/// A model of one tensor with four elements.
shardopt_status run(int ranks, Body body, const shardopt_allocator* allocator = nullptr) {
  struct Context {
    Body body;
    shardopt_model* model;
  } context{std::move(body), nullptr};
  const std::size_t extent = 4;
  const shardopt_tensor tensor{"w", 1, &extent, 0, 0, 0, 0, 0, 0};
  CHECK_OK(shardopt_model_create(&context.model));
  CHECK_OK(shardopt_model_add(context.model, &tensor, nullptr));
  CHECK_STATUS(shardopt_model_tie(context.model, "w", 0), SHARDOPT_CONFIG_ERROR, "already has a tensor named");
  const auto call = [](shardopt_comm* comm, void* erased) {
    return static_cast<Context*>(erased)->body(comm, static_cast<Context*>(erased)->model);
  };
  const shardopt_status status = shardopt_run_ranks(ranks, allocator, call, &context);
  shardopt_model_destroy(context.model);
  return status;
}

void fill_with_ones(void* /*context*/, std::size_t /*tensor*/, std::size_t /*first*/, float* values,
                    std::size_t count) {
  std::fill_n(values, count, 1.0F);
}

}  // namespace

TEST_CASE("uneven passes, a late divisor, the user's allocator and a checkpoint work through C") {
  static std::atomic<std::size_t> held = 0;
  const shardopt_allocator allocator{
      [](void*, std::size_t bytes) { return held += bytes, std::aligned_alloc(64, (bytes + 63) / 64 * 64); },
      [](void*, void* memory, std::size_t bytes) { held -= bytes, std::free(memory); }, nullptr};
  const testing::TemporaryFolder folder;
  const auto body = [&](shardopt_comm* comm, const shardopt_model* model) {
    shardopt_options options{};
    options.stage = 1;
    options.rule = "sgd";
    options.once_per_step = 1;
    shardopt_optimizer* optimizer = nullptr;
    CHECK_OK(shardopt_create(model, comm, &options, &optimizer));
    CHECK(held > 0);
    CHECK_OK(shardopt_initialize(optimizer, fill_with_ones, nullptr, nullptr));
    CHECK_OK(shardopt_set_group(optimizer, 0, "lr", 0.5));
    CHECK_STATUS(shardopt_prepare_saving(optimizer, "/dev/null/run"), SHARDOPT_IO_ERROR, "Not a directory");
    CHECK_OK(shardopt_prepare_saving(optimizer, folder.path().c_str()));
    CHECK_OK(shardopt_save(optimizer, folder.path().c_str(), "a \"note\"", 1));
    const void* weights = nullptr;
    CHECK_OK(shardopt_lease(optimizer, 0, nullptr));
    CHECK_OK(shardopt_weights(optimizer, 0, &weights));
    const std::array<float, 4> gradient{2, 2, 2, 2};
    for (int pass = 0; pass <= shardopt_comm_rank(comm); ++pass) {
      CHECK_OK(shardopt_begin_backward(optimizer, 1, 0, nullptr));
      CHECK_OK(shardopt_push(optimizer, 0, gradient.data(), 4));
      CHECK_OK(shardopt_finish(optimizer));
    }
    const double divisor = 12;
    double norm = 0;
    shardopt_report report{};
    CHECK_OK(shardopt_gradient_norm(optimizer, &divisor, &norm));
    CHECK_OK(shardopt_step(optimizer, &divisor, nullptr, &report));
    CHECK((norm == 1 && report.gradient_norm == 1 && report.applied == 1 && report.steps == 1));
    CHECK(static_cast<const float*>(weights)[3] == 0.75F);  // at the same address

    const char* note = nullptr;
    float master = 0;
    CHECK_OK(shardopt_load(optimizer, folder.path().c_str(), nullptr, &note));
    CHECK_OK(shardopt_read(optimizer, 0, SHARDOPT_MASTER, 3, &master, 1));
    CHECK((master == 1 && std::string(note) == "a \"note\""));
    shardopt_destroy(optimizer);
    return SHARDOPT_OK;
  };
  CHECK_OK(run(2, body, &allocator));
  CHECK(held == 0);
}

TEST_CASE("no exception crosses into C: each failure is a status and a message") {
  const auto body = [](shardopt_comm* comm, const shardopt_model* model) {
    shardopt_options options{};
    options.precision = "fp8";
    shardopt_optimizer* optimizer = nullptr;
    const void* weights = nullptr;
    CHECK_STATUS(shardopt_create(model, comm, &options, &optimizer), SHARDOPT_CONFIG_ERROR,
                 "fp32, bf16, fp16 or bf16-compact");
    CHECK_STATUS(shardopt_step(optimizer, nullptr, nullptr, nullptr), SHARDOPT_USAGE_ERROR, "`optimizer` is NULL");
    CHECK_OK(shardopt_create(model, comm, nullptr, &optimizer));
    CHECK_OK(shardopt_initialize(optimizer, fill_with_ones, nullptr, nullptr));
    CHECK_STATUS(shardopt_weights(optimizer, 0, &weights), SHARDOPT_USAGE_ERROR, "unit 0 is not leased");
    CHECK_STATUS(shardopt_lease(optimizer, 9, nullptr), SHARDOPT_USAGE_ERROR, "there is no unit 9");
    CHECK_STATUS(shardopt_done(optimizer, 0), SHARDOPT_USAGE_ERROR, "no backward pass has begun");
    CHECK_STATUS(shardopt_load(optimizer, "no such folder", nullptr, nullptr), SHARDOPT_IO_ERROR, "no such folder");
    shardopt_status status = shardopt_set_group(optimizer, 0, "momentum", 1);
    if (shardopt_comm_rank(comm) == 0) {
      CHECK_STATUS(shardopt_step(optimizer, nullptr, nullptr, nullptr), SHARDOPT_COMMUNICATION_ERROR,
                   "the rule adam has no setting momentum");
      status = SHARDOPT_OK;
    }
    shardopt_destroy(optimizer);
    return status;
  };
  CHECK_STATUS(run(2, body), SHARDOPT_CONFIG_ERROR, "the rule adam has no setting momentum");
  const shardopt_allocator refusing{[](void*, std::size_t) -> void* { return nullptr; },
                                    [](void*, void*, std::size_t) {}, nullptr};
  const auto create = [](shardopt_comm* comm, const shardopt_model* model) {
    shardopt_optimizer* optimizer = nullptr;
    return shardopt_create(model, comm, nullptr, &optimizer);
  };
  CHECK_STATUS(run(1, create, &refusing), SHARDOPT_MEMORY_ERROR, "cannot allocate");
}

TEST_CASE("the compact precision and overlapped steps work through C") {
  const auto body = [](shardopt_comm* comm, const shardopt_model* model) {
    shardopt_options options{};
    options.precision = "bf16-compact";
    options.rule = "sgd";
    options.overlap_steps = 1;
    shardopt_optimizer* optimizer = nullptr;
    CHECK_OK(shardopt_create(model, comm, &options, &optimizer));
    CHECK_OK(shardopt_initialize(optimizer, fill_with_ones, nullptr, nullptr));
    CHECK_OK(shardopt_set_group(optimizer, 0, "lr", 0x1p-8));
    const std::array<std::uint16_t, 4> minus_ones{0xBF80, 0xBF80, 0xBF80, 0xBF80};
    CHECK_OK(shardopt_begin_backward(optimizer, 1, 0, nullptr));
    CHECK_OK(shardopt_push(optimizer, 0, minus_ones.data(), 4));
    CHECK_OK(shardopt_finish(optimizer));
    CHECK_OK(shardopt_step(optimizer, nullptr, nullptr, nullptr));
    const void* weights = nullptr;
    CHECK_OK(shardopt_lease(optimizer, 0, nullptr));
    CHECK_OK(shardopt_weights(optimizer, 0, &weights));
    CHECK(static_cast<const std::uint16_t*>(weights)[3] == 0x3F81);  // a tie, which plain bf16 would leave at 1
    shardopt_destroy(optimizer);
    return SHARDOPT_OK;
  };
  CHECK_OK(run(2, body));
}

TEST_CASE("distributions and initialization from rank 0 work through C") {
  CHECK_OK(run(2, [](shardopt_comm* comm, const shardopt_model* model) {
    using shardopt::Distribution;
    shardopt_optimizer* optimizer = nullptr;
    CHECK_OK(shardopt_create(model, comm, nullptr, &optimizer));
    std::array<float, 4> actual{}, expected{};
    const auto check = [&](const shardopt_distribution& distribution, const Distribution& reference) {
      CHECK_OK(shardopt_initialize_from_distributions(optimizer, 42, &distribution, 1, nullptr));
      CHECK_OK(shardopt_read(optimizer, 0, SHARDOPT_MASTER, 0, actual.data(), 4));
      reference.fill(42, "w", 0, expected);
      CHECK(actual == expected);
    };
    check({SHARDOPT_CONSTANT, {3, 0}}, Distribution::constant(3));
    check({SHARDOPT_NORMAL, {1, 2}}, Distribution::normal(1, 2));
    check({SHARDOPT_UNIFORM, {1, 2}}, Distribution::uniform(1, 2));
    const shardopt_distribution negative{SHARDOPT_NORMAL, {0, -1}};
    CHECK_STATUS(shardopt_initialize_from_distributions(optimizer, 0, &negative, 1, nullptr), SHARDOPT_CONFIG_ERROR,
                 "standard deviation");
    CHECK_STATUS(shardopt_initialize_from_distributions(optimizer, 0, &negative, 0, nullptr), SHARDOPT_USAGE_ERROR,
                 "the model has 1 tensors");
    shardopt_destroy(optimizer);
    return SHARDOPT_OK;
  }));
}

TEST_CASE("only rank 0 is asked for the weights in shardopt_initialize_from_rank_zero") {
  CHECK_OK(run(2, [](shardopt_comm* comm, const shardopt_model* /*model*/) {
    const std::size_t extent = 256;  // so that each rank owns a part
    const shardopt_tensor tensor{"w", 1, &extent, 0, 0, 0, 0, 0, 0};
    shardopt_model* model = nullptr;
    shardopt_optimizer* optimizer = nullptr;
    CHECK_OK(shardopt_model_create(&model));
    CHECK_OK(shardopt_model_add(model, &tensor, nullptr));
    CHECK_OK(shardopt_create(model, comm, nullptr, &optimizer));
    const shardopt_fill fill_nothing = [](void*, std::size_t, std::size_t, float*, std::size_t) {};
    CHECK_OK(shardopt_initialize_from_rank_zero(
        optimizer, shardopt_comm_rank(comm) == 0 ? fill_with_ones : fill_nothing, nullptr, nullptr));
    float last = 0;
    CHECK_OK(shardopt_read(optimizer, 0, SHARDOPT_MASTER, extent - 1, &last, 1));
    CHECK(last == 1);
    shardopt_destroy(optimizer);
    shardopt_model_destroy(model);
    return SHARDOPT_OK;
  }));
}

TEST_CASE("buffers are saved and loaded through C, in place or by a copy function") {
  const testing::TemporaryFolder directory;
  CHECK_OK(run(2, [&](shardopt_comm* comm, const shardopt_model* model) {
    shardopt_optimizer* optimizer = nullptr;
    CHECK_OK(shardopt_create(model, comm, nullptr, &optimizer));
    CHECK_OK(shardopt_initialize(optimizer, fill_with_ones, nullptr, nullptr));
    std::int64_t direct = INT64_MAX, copied = -5;
    int copy_status = 0;
    const auto copy = [](void* context, void* destination, const void* source, std::size_t bytes) {
      std::memcpy(destination, source, bytes);
      return *static_cast<int*>(context);
    };
    const std::array<shardopt_model_buffer, 2> buffers{{{"direct", 0, nullptr, "I64", &direct, nullptr, nullptr},
                                                        {"copied", 0, nullptr, "I64", &copied, copy, &copy_status}}};
    CHECK_OK(shardopt_set_model_buffers(optimizer, buffers.data(), buffers.size()));
    CHECK_OK(shardopt_save(optimizer, directory.path().c_str(), nullptr, 0));
    direct = copied = 0;
    CHECK_OK(shardopt_load(optimizer, directory.path().c_str(), nullptr, nullptr));
    CHECK((direct == INT64_MAX && copied == -5));
    copy_status = 3;
    CHECK_STATUS(shardopt_save(optimizer, directory.path().c_str(), nullptr, 0), SHARDOPT_IO_ERROR,
                 R"(buffer "copied" returned 3)");
    shardopt_destroy(optimizer);
    return SHARDOPT_OK;
  }));
}
