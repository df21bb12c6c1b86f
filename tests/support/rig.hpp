#pragma once

// The optimizer behind a run-time choice of stage, precision and device, in plain floats. Tests that use it compile
// quickly, and run unchanged on a device whose memory they cannot touch.

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <shardopt/comm/communicator.hpp>
#include <shardopt/engine/statistics.hpp>
#include <shardopt/kernels/cpu/isa.hpp>
#include <shardopt/partition/memory_plan.hpp>
#include <shardopt/partition/model.hpp>
#include <shardopt/policy/options.hpp>
#include <shardopt/policy/strategy.hpp>

namespace shardopt {
class AnyOptimizer;
struct AnyGroup;
}  // namespace shardopt

namespace testing {

using namespace shardopt;
using Values = std::vector<float>;
using AdamOptions = BasicOptions<Adam::Group>;
using Fill = std::function<float(TensorId, std::size_t index)>;

/// The Device is the one that the test program is linked with: the adversarial one, a GPU, or a GPU's double.
enum class Hardware : std::uint8_t { Host, Device };

struct Setup {
  Stage stage = Stage::Two;
  Format format = Format::Fp32;
  int ranks = 2;  ///< that share the shards
  int replicas = 1;
  int parts = 1;  ///< of the model, which share the verdict
  Hardware hardware = Hardware::Host;
  Offload offload = Offload::None;
  std::uint64_t seed = 0;  ///< of the adversarial device
  bool overlap = true;
  int threads = 1;
  std::optional<Isa> isa{};
  std::chrono::milliseconds deadline = std::chrono::seconds(60);
  /// Sees each collective as it starts, and may change it or throw.
  std::function<void(int rank, Transfer&)> spy{};
};

std::string to_string(const Setup& setup);

struct StepResult {
  Outcome outcome = Outcome::Refused;
  double norm = 0;
  float loss_scale = 0;
  std::uint64_t steps = 0;
  bool operator==(const StepResult&) const = default;
};

/// Calling it waits for the device.
template <class T>
using Later = std::function<T()>;

class Lease {
 public:
  virtual ~Lease() = default;
  /// Enqueues a read, as a forward kernel would.
  virtual Later<Values> read(TensorId tensor) = 0;
  [[nodiscard]] virtual const void* address(TensorId tensor) const = 0;
};

/// Gradients given to it are multiplied by the loss scale, as a backward pass would.
class Pass {
 public:
  virtual ~Pass() = default;
  virtual void write(TensorId tensor, const Values& gradient, Contents contents = Contents::Zeros) = 0;
  /// Asks for the tensor's buffer, and writes nothing.
  virtual const void* claim(TensorId tensor) = 0;
  /// Overwrites its source as soon as that is allowed.
  virtual void push(TensorId tensor, const Values& gradient) = 0;
  virtual void done(UnitId unit) = 0;
  virtual void finish() = 0;
  /// Enqueues a read of the loss scale in device memory.
  virtual Later<Values> read_loss_scale() = 0;
};

class Optimizer {
 public:
  virtual ~Optimizer() = default;
  virtual void initialize(const Fill& fill) = 0;
  virtual std::unique_ptr<Lease> weights(UnitId unit) = 0;
  virtual void prefetch(UnitId unit) = 0;
  virtual std::unique_ptr<Pass> begin_backward(const PassOptions& options = {}) = 0;
  virtual Later<StepResult> start_step(const StepOptions& options = {}) = 0;
  virtual void discard_step() = 0;
  virtual double gradient_norm(const StepOptions& options = {}) = 0;
  virtual Adam::Group group(GroupId id) = 0;
  virtual void set_group(GroupId id, const Adam::Group& values) = 0;
  virtual Values read(TensorKey tensor, Field field) = 0;
  virtual void write(TensorKey tensor, Field field, const Values& values, std::size_t first = 0) = 0;
  virtual std::uint64_t steps() = 0;
  virtual std::uint64_t steps(TensorKey tensor) = 0;
  virtual float loss_scale() = 0;
  virtual const Model& model() = 0;
  virtual MemoryPlan memory_plan() = 0;
  virtual Statistics statistics() = 0;
  virtual AnyOptimizer& real() = 0;

  StepResult step(const StepOptions& options = {}) { return start_step(options)(); }
  Values working_weights(TensorId tensor) { return weights(model()[tensor].unit)->read(tensor)(); }

  /// A whole pass, in which each listed tensor's gradient has one value throughout.
  void backward(const std::vector<std::pair<TensorId, float>>& gradients, const PassOptions& options = {});
};

/// One rank's view of a job.
class Rank {
 public:
  virtual ~Rank() = default;
  [[nodiscard]] virtual int rank()
      const = 0;  ///< in the whole job, counted shard by shard, then by replica, then by part
  [[nodiscard]] virtual int size() const = 0;
  /// Not yet initialised.
  virtual std::unique_ptr<Optimizer> construct(const Model& model, const AdamOptions& options,
                                               const Strategy& strategy) = 0;
  std::unique_ptr<Optimizer> construct(const Model& model, const AdamOptions& options, Stage stage, Format format,
                                       Offload offload = Offload::None) {
    return construct(model, options, {stage, {format, format}, offload});
  }
  /// For any rule.
  virtual std::unique_ptr<Optimizer> construct(const Strategy& strategy, const Model& model,
                                               const BasicOptions<AnyGroup>& options) = 0;
};

/// Runs `body` on threads.
void run(const Setup& setup, const std::function<void(Rank&)>& body);

/// The same, whatever `setup.hardware` says. Each test program defines it for its device.
void run_on_device(const Setup& setup, const std::function<void(Rank&)>& body);

/// Runs `body` with an optimizer whose weights all start at 1. Unless the options say otherwise, fp16 starts from a
/// loss scale that small whole gradients fit under.
void run(const Setup& setup, const Model& model, AdamOptions options,
         const std::function<void(Optimizer&, int rank)>& body);

}  // namespace testing
