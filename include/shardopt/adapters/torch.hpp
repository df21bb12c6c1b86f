#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/utils.h>

#include <shardopt/adapters/any_optimizer.hpp>
#include <shardopt/adapters/torch_buffers.hpp>
#include <shardopt/adapters/torch_device.hpp>
#include <shardopt/adapters/torch_edits.hpp>
#include <shardopt/adapters/torch_model.hpp>

namespace shardopt {

struct TorchOptions {
  Stage stage = Stage::Two;
  Offload offload = Offload::None;
  RuleKind rule = RuleKind::Adam;
  AnyOptions options{};
  std::function<GroupId(const std::string& name, const torch::Tensor& parameter)> group_of{};
  /// For stage 3: the submodules that are called through `run`, in forward order. All else stays whole.
  std::vector<std::shared_ptr<torch::nn::Module>> blocks{};
  std::function<Stream()> current_stream{};  ///< unset takes libtorch's current stream of the module's device
  bool compact = false;                      ///< Bf16Compact, for a module in bf16
  /// How many gradients a parameter gets in one backward pass. That is 1, unless it is used in several recomputed
  /// segments, each of which runs a backward pass of its own.
  std::function<std::uint32_t(const std::string& name)> get_contributions{};
  /// Whether a buffer starts from rank 0's values, and is saved and loaded. Unset means that all are.
  std::function<bool(const std::string& name)> is_persistent_buffer{};
};

/// Trains a torch::nn::Module. The parameters point into the optimizer's memory while it lives, and have no `grad`.
/// The precision is that of the parameters, and every rank starts from rank 0's values.
class TorchOptimizer {
 public:
  /// Collective. `comm` is a Communicator or a Topology on the module's device.
  template <class Comm>
  TorchOptimizer(torch::nn::Module& module, Comm&& comm, TorchOptions options = {})
      : options_(checked(std::move(options))),
        described_(module, options_.blocks, options_.group_of, options_.get_contributions),
        buffers_(module, options_.is_persistent_buffer),
        device_(detail::check_torch_device(described_, comm)),
        core_({options_.stage, formats(), options_.offload, options_.rule}, described_.model, comm, options_.options),
        units_(described_.model.unit_count()) {
    detail::Engine& engine = *detail::EngineAccess::of(core_);
    buffers_.broadcast_from_rank_zero(engine);
    take_over_parameters();
    engine.set_checkpoint_hooks(
        {.before_save = [this] { prepare_save(); }, .list_buffers = [this] { return buffers_.list_buffers(); }});
  }
  TorchOptimizer(const TorchOptimizer&) = delete;
  TorchOptimizer& operator=(const TorchOptimizer&) = delete;

  /// Gives the parameters memory of their own again. At stage 3 that would take a collective, so unless `restore` came
  /// first, any use of the blocks' parameters throws.
  ~TorchOptimizer() {
    detail::while_tearing_down([&] { detail::EngineAccess::of(core_)->set_checkpoint_hooks({}); });
    for (torch::Tensor& parameter : described_.parameters) {
      detail::while_tearing_down([&] {
        torch::autograd::impl::set_post_acc_grad_hooks(parameter, nullptr);
        if (!is_restored_) give_own_memory(parameter);
      });
    }
  }

  /// For groups, the norm, checkpoints and the rest.
  [[nodiscard]] AnyOptimizer& core() { return core_; }

  /// In place of `loss.backward()`, once for each micro-batch.
  void backward(const torch::Tensor& loss, const PassOptions& options = {}) {
    check_not_restored();
    check_none_unfrozen();
    pass_ = core_.begin_backward(options, stream());
    push_counts_.assign(described_.parameters.size(), 0);
    try {
      const detail::SingleThreadedBackward on_this_thread;
      const float scale = pass_->loss_scale();
      (scale == 1 ? loss : loss.to(torch::kFloat) * scale).backward();
      leave_block();
      std::exchange(pass_, std::nullopt)->finish();
    } catch (...) {
      pass_.reset();
      leave_block();
      throw;
    }
  }

  /// In place of clipping, `step` and `zero_grad`.
  StepReport step(const StepOptions& options = {}) {
    check_not_restored();
    check_none_unfrozen();
    absorb_edits();
    for (Unit& unit : units_) unit.uses_left = 0;
    return core_.step({.divisor = options.divisor}, stream());  // no overlap, since the parameters keep their addresses
  }

  /// In place of `block->forward(arguments...)`. Collective at stage 3, where it gathers the block's weights now and
  /// for its backward pass. Such calls do not nest.
  template <class Block, class... Arguments>
  auto run(Block& block, Arguments&&... arguments) {
    const std::optional<UnitId> unit = sharded_unit_of(*block);
    if (!unit) return block->forward(std::forward<Arguments>(arguments)...);
    if (std::exchange(is_in_forward_, true)) throw UsageError({"a block is run inside another"});
    const auto leave = [&](TorchOptimizer*) {
      is_in_forward_ = false;
      unbind(*unit);
    };
    const std::unique_ptr<TorchOptimizer, decltype(leave)> guard(this, leave);
    bind(*unit);
    const std::uint64_t first_node = at::sequence_number::peek();
    auto outputs = block->forward(std::forward<Arguments>(arguments)...);
    const auto entered = std::make_shared<bool>(false);
    for_each_tensor(outputs, [&](torch::Tensor& output) { watch(output, *unit, first_node, entered); });
    if (entered.use_count() > 1) ++units_[*unit].uses_left;
    return outputs;
  }

  /// Collective. Ends training, and gives every parameter its whole weights in memory of its own.
  void restore() {
    check_not_restored();
    for (UnitId unit = 0; unit < units_.size(); ++unit) {
      if (!units_[unit].lease) bind(unit);
      for (const TensorId tensor : core_.layout().tensors_of(unit)) give_own_memory(parameter(tensor));
      units_[unit].lease.reset();
    }
    is_restored_ = true;
  }

 private:
  struct Unit {
    std::optional<WeightLease<AnyElement>> lease;
    std::size_t uses_left = 0;  // whose backward pass is still to come
  };

  struct PushHook final : torch::autograd::PostAccumulateGradHook {
    PushHook(TorchOptimizer& to, TensorId id) : owner(to), tensor(id) {}
    void operator()(const torch::autograd::Variable& parameter) override { owner.push(tensor, parameter); }

    TorchOptimizer& owner;
    TensorId tensor;
  };

  [[nodiscard]] Formats formats() const {
    if (!options_.compact) return {described_.format, described_.format};
    if (described_.format != Format::Bf16) throw ConfigError({"`compact` needs a module in bf16"});
    return Bf16Compact::kFormats;
  }

  static TorchOptions checked(TorchOptions options) {
    if (options.stage == Stage::Three && options.blocks.empty())
      throw ConfigError({"stage 3 needs TorchOptions::blocks"});
    return options;
  }

  template <class Outputs, class Visitor>
  static void for_each_tensor(Outputs& outputs, const Visitor& visit) {
    if constexpr (std::same_as<Outputs, torch::Tensor>) {
      visit(outputs);
    } else if constexpr (requires { outputs.begin(); }) {
      for (auto& each : outputs) for_each_tensor(each, visit);
    } else {
      static_assert(
          requires { std::tuple_size<Outputs>::value; },
          "shardopt: a block must return tensors: alone, in tuples or in vectors");
      std::apply([&](auto&... each) { (for_each_tensor(each, visit), ...); }, outputs);
    }
  }

  [[nodiscard]] Stream stream() const {
    return options_.current_stream ? options_.current_stream() : detail::get_current_stream(device_);
  }
  torch::Tensor& parameter(TensorId tensor) { return described_.parameters[tensor.index]; }

  void check_not_restored() const {
    if (is_restored_) throw UsageError({"the module has been restored, so this optimizer no longer trains it"});
  }

  [[nodiscard]] std::optional<UnitId> sharded_unit_of(const torch::nn::Module& block) const {
    if (options_.stage != Stage::Three || is_restored_) return std::nullopt;
    const auto found = std::find_if(options_.blocks.begin(), options_.blocks.end(),
                                    [&](const auto& each) { return each.get() == &block; });
    if (found == options_.blocks.end())
      throw UsageError({"the module ", block.name(), " is not in TorchOptions::blocks"});
    const auto unit = static_cast<UnitId>(found - options_.blocks.begin()) + 1;
    return unit < units_.size() ? std::optional(unit) : std::nullopt;
  }

  void check_none_unfrozen() {
    for (std::size_t index = 0; const TensorSpec& spec : core_.model().tensors()) {
      if (!parameter({index++}).requires_grad() || !spec.frozen) continue;
      throw UsageError({"parameter ", detail::quote(spec.name),
                        " requires a gradient, but did not when the optimizer was constructed, so it has no state"});
    }
  }

  // Collective if a parameter has been edited in place, which autograd counts in its version.
  void absorb_edits() {
    for (TensorId tensor; tensor.index < versions_.size(); ++tensor.index) {
      const torch::Tensor& edited = parameter(tensor);
      const TensorSpec& spec = core_.model()[tensor];
      if (std::exchange(versions_[tensor.index], edited._version()) == edited._version() || edited.numel() == 0)
        continue;
      if (!units_[spec.unit].lease && !is_restored_) {
        throw UsageError(
            {"parameter ", detail::quote(spec.name),
             " was edited in place, but at stage 3 its block has only a temporary copy; use core().write"});
      }
      const Formats formats = core_.layout().formats_of(spec);
      const bool is_own_master =
          formats.weight == formats.master() && (options_.offload == Offload::None || device_.is_cpu());
      if (is_restored_ || (!spec.frozen && !is_own_master))
        detail::copy_edits_to_masters(core_, tensor, edited, stream());
    }
  }

  void prepare_save() {
    absorb_edits();
    // A save takes no stream, and would otherwise read an fp32 parameter before an edit's kernel has run.
    if (!device_.is_cpu()) c10::impl::VirtualGuardImpl(device_.type()).getStream(device_).synchronize();
  }

  void take_over_parameters() {
    const torch::NoGradGuard no_gradients;
    core_.initialize_from_rank_zero(
        [&](TensorId tensor, std::size_t first, std::span<float> values) {
          const auto count = static_cast<std::int64_t>(values.size());
          torch::from_blob(values.data(), {count})
              .copy_(parameter(tensor).reshape({-1}).narrow(0, static_cast<std::int64_t>(first), count));
        },
        stream());
    for (std::size_t index = 0; torch::Tensor & each : described_.parameters) {
      // A storage of its own, which `bind` points at the lease. Views that autograd has saved follow it.
      each.set_data(torch::empty(each.sizes(), each.options()));
      each.mutable_grad().reset();
      point(each, nullptr);
      if (each.requires_grad())
        torch::autograd::impl::set_post_acc_grad_hooks(each, std::make_unique<PushHook>(*this, TensorId{index}));
      versions_.push_back(each._version());
      ++index;
    }
    for (UnitId unit = 0; unit < (options_.stage == Stage::Three ? 1 : units_.size()); ++unit) bind(unit);
  }

  // With no bytes, a kernel that reads it gets an error from torch rather than a crash.
  static void point(torch::Tensor& parameter, const std::byte* weights) {
    c10::StorageImpl& storage = *parameter.storage().unsafeGetStorageImpl();
    storage.set_data_ptr_noswap(c10::DataPtr(const_cast<std::byte*>(weights), parameter.device()));
    storage.set_nbytes(weights != nullptr ? parameter.nbytes() : 0);
  }

  // In the same storage, so that views of the parameter follow.
  static void give_own_memory(torch::Tensor& parameter) {
    if (parameter.storage().data() == nullptr && parameter.numel() > 0) {
      c10::StorageImpl& empty = *parameter.storage().unsafeGetStorageImpl();
      empty.set_nbytes(parameter.nbytes());  // or a check of the size would fail first, with another message
      return empty.release_data_and_set_meta_custom_data_ptr_error_msg_(
          "shardopt: this parameter was sharded at stage 3, and its optimizer has gone; call restore() first");
    }
    const c10::Storage& storage = parameter.storage();
    const torch::Tensor copy = torch::empty({0}, parameter.options().requires_grad(false)).set_(storage).clone();
    storage.set_data_ptr_noswap(copy.storage().set_data_ptr(c10::DataPtr(nullptr, copy.device())));
  }

  void bind(UnitId unit) {
    const auto& lease = units_[unit].lease.emplace(core_.weights(unit, stream()));
    for (const TensorId tensor : core_.layout().tensors_of(unit)) point(parameter(tensor), lease[tensor].data);
  }

  void unbind(UnitId unit) {
    for (const TensorId tensor : core_.layout().tensors_of(unit)) point(parameter(tensor), nullptr);
    units_[unit].lease.reset();
  }

  void watch(torch::Tensor& output, UnitId unit, std::uint64_t first_node, const std::shared_ptr<bool>& entered) {
    if (!output.defined()) return;
    // A view may be of the weights, and would lose its hook if it were changed in place.
    if (output.is_view() || (output.has_storage() && output.is_leaf() && is_parameter_of(unit, output)))
      output = output.clone();
    if (output.grad_fn() == nullptr || output.grad_fn()->sequence_nr() < first_node) return;
    output.register_hook([this, unit, entered, alive = std::weak_ptr(lifetime_)](const torch::Tensor& /*gradient*/) {
      if (alive.expired()) throw UsageError({"a backward pass runs after its optimizer has gone"});
      enter_block(unit, !std::exchange(*entered, true));
    });
  }

  bool is_parameter_of(UnitId unit, const torch::Tensor& tensor) {
    const auto tensors = core_.layout().tensors_of(unit);
    return std::any_of(tensors.begin(), tensors.end(), [&](TensorId id) { return parameter(id).is_alias_of(tensor); });
  }

  // Autograd runs later nodes first, so reaching a block's output means that it is through with the block before.
  void enter_block(UnitId unit, bool is_first_output) {
    check_in_backward();
    if (!is_first_output && current_block_ == unit) return;
    leave_block();
    bind(unit);
    current_block_ = unit;
  }

  void leave_block() {
    if (!current_block_) return;
    const UnitId unit = *std::exchange(current_block_, std::nullopt);
    unbind(unit);
    if (pass_ && units_[unit].uses_left > 0 && --units_[unit].uses_left == 0 && !awaits_recomputation(unit))
      pass_->done(unit);
  }

  // A recomputed use is not counted until it runs, so only the declared contributions show that one is still to come.
  [[nodiscard]] bool awaits_recomputation(UnitId unit) const {
    const auto tensors = core_.layout().tensors_of(unit);
    return std::any_of(tensors.begin(), tensors.end(), [&](TensorId tensor) {
      return push_counts_[tensor.index] > 0 && push_counts_[tensor.index] < core_.model()[tensor].contributions;
    });
  }

  void check_in_backward() const {
    if (!pass_) throw UsageError({"call optimizer.backward(loss) in place of loss.backward()"});
  }

  void push(TensorId tensor, const torch::Tensor& parameter) {
    const torch::Tensor gradient = std::exchange(parameter.mutable_grad(), {});
    check_in_backward();
    const auto& lease = units_[core_.model()[tensor].unit].lease;
    if (lease && parameter.numel() > 0 && parameter.const_data_ptr() != (*lease)[tensor].data) {
      throw UsageError(
          {"parameter ", detail::quote(core_.model()[tensor].name),
           " has been given other memory, as torch::load and set_data do; load before you construct the optimizer"});
    }
    if (!gradient.defined()) return;
    if (const TensorSpec& spec = core_.model()[tensor]; ++push_counts_[tensor.index] > spec.contributions) {
      throw UsageError({"parameter ", detail::quote(spec.name), " gets more than ", spec.contributions,
                        " gradients in one backward pass, as under recomputation; declare how many in "
                        "TorchOptions::get_contributions"});
    }
    const torch::Tensor dense = (gradient.is_sparse() ? gradient.to_dense() : gradient).contiguous();
    const Format format = core_.layout().formats_of(core_.model()[tensor]).gradient;
    pass_->push(tensor,
                ConstElements{static_cast<const std::byte*>(dense.const_data_ptr()),
                              static_cast<std::size_t>(dense.numel()), format},
                stream());
  }

  TorchOptions options_;
  detail::TorchModel described_;
  detail::TorchBuffers buffers_;
  torch::Device device_;
  AnyOptimizer core_;
  std::vector<Unit> units_;
  std::vector<std::int64_t> versions_;      // by tensor, at the last step or save
  std::vector<std::uint32_t> push_counts_;  // by tensor, in this pass
  std::optional<BackwardPass<AnyElement>> pass_;
  std::optional<UnitId> current_block_;
  bool is_in_forward_ = false;
  bool is_restored_ = false;
  std::shared_ptr<int> lifetime_ = std::make_shared<int>();
};

}  // namespace shardopt
