// The C interface. Compile this file into your program.
#include "shardopt_c.h"

#include <algorithm>
#include <memory_resource>
#include <optional>
#include <string>
#include <vector>

#include <shardopt/shardopt.hpp>
#ifdef SHARDOPT_C_CHECKPOINTS
#include <shardopt/checkpoint.hpp>
#endif
#ifdef SHARDOPT_C_MPI
#include <shardopt/comm/mpi.hpp>
#endif
#ifdef SHARDOPT_C_NCCL
#include <shardopt/comm/nccl.hpp>
#endif

using namespace shardopt;

struct shardopt_model {
  Model model;
};

struct shardopt_comm {
  shardopt_comm() = default;
  shardopt_comm(const shardopt_comm&) = delete;
  shardopt_comm& operator=(const shardopt_comm&) = delete;
  virtual ~shardopt_comm() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;
  virtual void abort(const char* reason) = 0;
  virtual AnyOptimizer construct(const Strategy& strategy, const Model& model, const AnyOptions& options,
                                 shardopt_comm* replicas, shardopt_comm* verdict) = 0;
};

struct shardopt_optimizer {
  AnyOptimizer real;
  bool overlaps_steps;
  std::vector<std::vector<WeightLease<AnyElement>>> leases = decltype(leases)(real.model().unit_count());
  std::optional<BackwardPass<AnyElement>> pass{};
  std::string metadata{};
};

namespace {

thread_local std::string last_error;

template <class Call>
shardopt_status status_of(const Call& call) noexcept {
  const auto failed = [](shardopt_status status) {
    detail::while_tearing_down([] { last_error = detail::describe_current_exception(); });
    return status;
  };
  try {
    call();
    return SHARDOPT_OK;
  } catch (const ConfigError&) {
    return failed(SHARDOPT_CONFIG_ERROR);
  } catch (const UsageError&) {
    return failed(SHARDOPT_USAGE_ERROR);
  } catch (const MemoryError&) {
    return failed(SHARDOPT_MEMORY_ERROR);
  } catch (const std::bad_alloc&) {
    return failed(SHARDOPT_MEMORY_ERROR);
  } catch (const StalledError&) {
    return failed(SHARDOPT_STALLED);
  } catch (const MismatchError&) {
    return failed(SHARDOPT_MISMATCH);
  } catch (const CommunicationError&) {
    return failed(SHARDOPT_COMMUNICATION_ERROR);
  } catch (const IoError&) {
    return failed(SHARDOPT_IO_ERROR);
  } catch (const DeviceError&) {
    return failed(SHARDOPT_DEVICE_ERROR);
  } catch (...) {
    return failed(SHARDOPT_OTHER_ERROR);
  }
}

template <class T>
T* given(T* pointer, const char* name) {
  if (pointer == nullptr) throw UsageError({"`", name, "` is NULL"});
  return pointer;
}

template <class Call>
shardopt_status with(shardopt_optimizer* optimizer, const Call& call) {
  return status_of([&] { call(given(optimizer, "optimizer")->real); });
}

template <class Call>
shardopt_status with_pass(shardopt_optimizer* optimizer, const Call& call) {
  return status_of([&] {
    if (!given(optimizer, "optimizer")->pass) throw UsageError({"no backward pass has begun"});
    call(*optimizer->pass);
  });
}

std::vector<WeightLease<AnyElement>>& leases_on(shardopt_optimizer* optimizer, size_t unit) {
  optimizer->real.model().check_unit(unit);
  if (optimizer->leases[unit].empty()) throw UsageError({"unit ", unit, " is not leased"});
  return optimizer->leases[unit];
}

Field field_of(shardopt_field field) {
  Setting{"the field", static_cast<double>(field), 0, 4}.check<UsageError>();
  return static_cast<Field>(field);
}

StepOptions step_options(const double* divisor) { return divisor != nullptr ? StepOptions{*divisor} : StepOptions{}; }

Shape make_shape(size_t axis_count, const size_t* extents) {
  if (axis_count == 0) return {};
  return {given(extents, "shape"), extents + axis_count};
}

Initializer wrap_fill(shardopt_fill fill, void* context) {
  given(fill, "fill");
  return [=](TensorId tensor, size_t first, std::span<float> values) {
    fill(context, tensor.index, first, values.data(), values.size());
  };
}

Distribution make_distribution(const shardopt_distribution& distribution) {
  const auto [first, second] = distribution.parameters;
  if (distribution.kind == SHARDOPT_CONSTANT) return Distribution::constant(first);
  if (distribution.kind == SHARDOPT_NORMAL) return Distribution::normal(first, second);
  if (distribution.kind == SHARDOPT_UNIFORM) return Distribution::uniform(first, second);
  throw UsageError({"there is no distribution of kind ", static_cast<int>(distribution.kind)});
}

ModelBuffer make_model_buffer(const shardopt_model_buffer& buffer) {
  ModelBuffer result{given(buffer.name, "name"), make_shape(buffer.axes, buffer.shape), given(buffer.dtype, "dtype")};
  if (buffer.copy == nullptr) {
    result.data = buffer.data;
    return result;
  }
  const auto copy = [buffer, name = result.name](void* destination, const void* source, size_t bytes) {
    if (const int code = buffer.copy(buffer.context, destination, source, bytes); code != 0)
      throw DeviceError({"the copy function of buffer ", detail::quote(name), " returned ", code});
  };
  result.read = [copy, data = buffer.data](std::span<std::byte> bytes) { copy(bytes.data(), data, bytes.size()); };
  result.write = [copy, data = buffer.data](std::span<const std::byte> bytes) {
    copy(data, bytes.data(), bytes.size());
  };
  return result;
}

[[maybe_unused]] shardopt_status not_compiled(const char* macro) {
  return status_of([&] { throw ConfigError({"shardopt_c.cpp was compiled without -D", macro}); });
}

class CallbackResource final : public std::pmr::memory_resource {
 public:
  explicit CallbackResource(const shardopt_allocator* calls)
      : calls_(calls != nullptr ? *calls : shardopt_allocator{}) {
    if (calls != nullptr && (calls->allocate == nullptr || calls->deallocate == nullptr))
      throw UsageError({"an allocator needs both functions"});
  }

  /// Null for the default.
  memory_resource* get() { return calls_.allocate != nullptr ? this : nullptr; }

 private:
  void* do_allocate(size_t bytes, size_t /*alignment*/) override {
    void* memory = calls_.allocate(calls_.context, bytes);
    if (memory == nullptr) throw std::bad_alloc();
    return memory;
  }
  void do_deallocate(void* memory, size_t bytes, size_t /*alignment*/) override {
    calls_.deallocate(calls_.context, memory, bytes);
  }
  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  shardopt_allocator calls_;
};

template <class Comm>
class Borrowed : public shardopt_comm {
 public:
  explicit Borrowed(Comm& comm) : comm_(comm) {}

  [[nodiscard]] int rank() const override { return comm_.rank(); }
  [[nodiscard]] int size() const override { return comm_.size(); }
  void abort(const char* reason) override { comm_.abort(reason); }

  AnyOptimizer construct(const Strategy& strategy, const Model& model, const AnyOptions& options,
                         shardopt_comm* replicas, shardopt_comm* verdict) override {
    Topology topology(comm_);
    if (replicas != nullptr) topology = topology.with_replicas(of_same_kind(replicas));
    if (verdict != nullptr) topology = topology.with_verdict(of_same_kind(verdict));
    return {strategy, model, topology, options};
  }

 private:
  static Comm& of_same_kind(shardopt_comm* other) {
    if (auto* same = dynamic_cast<Borrowed*>(other)) return same->comm_;
    throw UsageError({"an optimizer's communicators must be of one kind"});
  }

  Comm& comm_;
};

template <class Comm>
struct Holder {
  template <class Make>
  Holder(const shardopt_allocator* calls, const Make& make) : allocator(calls), held(make(allocator.get())) {}

  CallbackResource allocator;
  Comm held;
};

template <class Comm>
struct Owner final : private Holder<Comm>, Borrowed<Comm> {
  template <class Make>
  Owner(const shardopt_allocator* calls, const Make& make) : Holder<Comm>(calls, make), Borrowed<Comm>(this->held) {}
};

}  // namespace

const char* shardopt_last_error() { return last_error.c_str(); }

shardopt_status shardopt_model_create(shardopt_model** model) {
  return status_of([&] {
    shardopt_model*& result = *given(model, "model");
    result = new shardopt_model;
  });
}
void shardopt_model_destroy(shardopt_model* model) { delete model; }

shardopt_status shardopt_model_add(shardopt_model* model, const shardopt_tensor* tensor, size_t* id) {
  return status_of([&] {
    const shardopt_tensor& spec = *given(tensor, "tensor");
    const Shape shape = make_shape(spec.axes, spec.shape);
    const TensorId added =
        given(model, "model")
            ->model.add({given(spec.name, "name"), shape, spec.unit, spec.group, spec.frozen != 0, spec.keep_fp32 != 0,
                         std::max(spec.contributions, 1U), spec.outside_norm == 0});
    if (id != nullptr) *id = added.index;
  });
}
shardopt_status shardopt_model_tie(shardopt_model* model, const char* alias, size_t tensor) {
  return status_of([&] { given(model, "model")->model.tie(given(alias, "alias"), {tensor}); });
}
shardopt_status shardopt_model_keep_resident(shardopt_model* model, size_t unit) {
  return status_of([&] { given(model, "model")->model.keep_resident(unit); });
}

shardopt_status shardopt_run_ranks(int ranks, const shardopt_allocator* allocator,
                                   shardopt_status (*body)(shardopt_comm*, void*), void* context) {
  struct RankFailed : Error {
    explicit RankFailed(shardopt_status returned)
        : Error({last_error.empty() ? "a rank returned an error" : last_error}), status(returned) {}
    shardopt_status status;
  };
  shardopt_status first = SHARDOPT_OK;
  const shardopt_status own = status_of([&] {
    CallbackResource resource(allocator);
    const auto run_rank = [&](ThreadCommunicator<>& threads) {
      Borrowed comm(threads);
      if (const shardopt_status status = given(body, "body")(&comm, context); status != SHARDOPT_OK) {
        throw RankFailed(status);
      }
    };
    try {
      run_ranks(ranks, run_rank, {.device = {.allocator = resource.get()}});
    } catch (const RankFailed& failure) {
      first = failure.status;
      throw;
    }
  });
  return first != SHARDOPT_OK ? first : own;
}

shardopt_status shardopt_comm_from_mpi([[maybe_unused]] const void* mpi_comm,
                                       [[maybe_unused]] const shardopt_allocator* allocator,
                                       [[maybe_unused]] shardopt_comm** comm) {
#ifdef SHARDOPT_C_MPI
  return status_of([&] {
    shardopt_comm*& result = *given(comm, "comm");
    const auto* mpi = static_cast<const MPI_Comm*>(given(mpi_comm, "mpi_comm"));
    result = new Owner<MpiCommunicator>(
        allocator, [&](auto* resource) { return MpiCommunicator(*mpi, {.device = {.allocator = resource}}); });
  });
#else
  return not_compiled("SHARDOPT_C_MPI");
#endif
}

shardopt_status shardopt_comm_from_nccl([[maybe_unused]] void* nccl_comm,
                                        [[maybe_unused]] const shardopt_allocator* allocator,
                                        [[maybe_unused]] shardopt_comm** comm) {
#ifdef SHARDOPT_C_NCCL
  return status_of([&] {
    shardopt_comm*& result = *given(comm, "comm");
    result = new Owner<NcclCommunicator>(allocator, [&](auto* resource) {
      return NcclCommunicator(static_cast<ncclComm_t>(nccl_comm), {.device = {.allocator = resource}});
    });
  });
#else
  return not_compiled("SHARDOPT_C_NCCL");
#endif
}

void shardopt_comm_destroy(shardopt_comm* comm) { delete comm; }
int shardopt_comm_rank(const shardopt_comm* comm) { return comm != nullptr ? comm->rank() : -1; }
int shardopt_comm_size(const shardopt_comm* comm) { return comm != nullptr ? comm->size() : 0; }
shardopt_status shardopt_comm_abort(shardopt_comm* comm, const char* reason) {
  return status_of([&] { given(comm, "comm")->abort(given(reason, "reason")); });
}

shardopt_status shardopt_create(const shardopt_model* model, shardopt_comm* comm, const shardopt_options* options,
                                shardopt_optimizer** optimizer) {
  return status_of([&] {
    shardopt_optimizer*& result = *given(optimizer, "optimizer");
    const shardopt_options chosen = options != nullptr ? *options : shardopt_options{};
    StrategyNames names;
    if (chosen.stage != 0) names.stage = chosen.stage;
    if (chosen.precision != nullptr) names.precision = chosen.precision;
    if (chosen.offload != nullptr) names.offload = chosen.offload;
    if (chosen.rule != nullptr) names.rule = chosen.rule;
    AnyOptions all;
    if (chosen.groups != 0) all.groups.resize(chosen.groups);
    if (chosen.max_gradient_norm != 0) all.max_gradient_norm = chosen.max_gradient_norm;
    if (chosen.initial_loss_scale != 0) all.loss_scaling.initial = chosen.initial_loss_scale;
    if (chosen.once_per_step != 0) all.schedule = Schedule::OncePerStep;
    if (chosen.bucket_elements != 0) all.bucket_elements = chosen.bucket_elements;
    if (chosen.offload_directory != nullptr) all.offload.directory = chosen.offload_directory;
    all.rounding_seed = chosen.rounding_seed;
    result = new shardopt_optimizer{
        given(comm, "comm")
            ->construct(names.parse(), given(model, "model")->model, all, chosen.replicas, chosen.verdict),
        chosen.overlap_steps != 0};
  });
}
void shardopt_destroy(shardopt_optimizer* optimizer) { delete optimizer; }

shardopt_status shardopt_initialize(shardopt_optimizer* optimizer, shardopt_fill fill, void* context, void* stream) {
  return with(optimizer, [&](AnyOptimizer& real) { real.initialize(wrap_fill(fill, context), stream); });
}
shardopt_status shardopt_initialize_from_rank_zero(shardopt_optimizer* optimizer, shardopt_fill fill, void* context,
                                                   void* stream) {
  return with(optimizer, [&](AnyOptimizer& real) { real.initialize_from_rank_zero(wrap_fill(fill, context), stream); });
}
shardopt_status shardopt_initialize_from_distributions(shardopt_optimizer* optimizer, uint64_t seed,
                                                       const shardopt_distribution* distributions, size_t count,
                                                       void* stream) {
  return with(optimizer, [&](AnyOptimizer& real) {
    const Model& model = real.model();
    if (count != model.tensors().size())
      throw UsageError({"`count` is ", count, ", but the model has ", model.tensors().size(), " tensors"});
    std::vector<Distribution> checked;
    for (size_t index = 0; index < count; ++index)
      checked.push_back(make_distribution(given(distributions, "distributions")[index]));
    real.initialize(
        make_initializer(model, seed, [&](const TensorSpec& spec) { return checked[model.find(spec.name).index]; }),
        stream);
  });
}
shardopt_status shardopt_set_model_buffers(shardopt_optimizer* optimizer, const shardopt_model_buffer* buffers,
                                           size_t count) {
  return with(optimizer, [&](AnyOptimizer& real) {
    std::vector<ModelBuffer> converted;
    for (size_t index = 0; index < count; ++index)
      converted.push_back(make_model_buffer(given(buffers, "buffers")[index]));
    real.set_model_buffers(std::move(converted));
  });
}
shardopt_status shardopt_set_group(shardopt_optimizer* optimizer, size_t group, const char* setting, double value) {
  return with(optimizer, [&](AnyOptimizer& real) {
    real.set_group(group, real.group(group).set(given(setting, "setting"), value));
  });
}

shardopt_status shardopt_lease(shardopt_optimizer* optimizer, size_t unit, void* stream) {
  return with(optimizer, [&](AnyOptimizer& real) {
    WeightLease<AnyElement> lease = real.weights(unit, stream);
    optimizer->leases[unit].push_back(std::move(lease));
  });
}
shardopt_status shardopt_weights(shardopt_optimizer* optimizer, size_t tensor, const void** weights) {
  return with(optimizer, [&](AnyOptimizer& real) {
    *given(weights, "weights") = leases_on(optimizer, real.model()[{tensor}].unit).back()[TensorId{tensor}].data;
  });
}
shardopt_status shardopt_release(shardopt_optimizer* optimizer, size_t unit) {
  return with(optimizer, [&](AnyOptimizer& /*real*/) { leases_on(optimizer, unit).pop_back(); });
}
shardopt_status shardopt_prefetch(shardopt_optimizer* optimizer, size_t unit) {
  return with(optimizer, [&](AnyOptimizer& real) { real.prefetch(unit); });
}

shardopt_status shardopt_begin_backward(shardopt_optimizer* optimizer, double weight, int last, void* stream) {
  return with(optimizer, [&](AnyOptimizer& real) {
    optimizer->pass = real.begin_backward({weight, last != 0}, stream);
  });
}
shardopt_status shardopt_loss_scale(shardopt_optimizer* optimizer, float* scale) {
  return with_pass(optimizer, [&](auto& pass) { *given(scale, "scale") = pass.loss_scale(); });
}
shardopt_status shardopt_loss_scale_on_device(shardopt_optimizer* optimizer, const float** scale) {
  return with_pass(optimizer, [&](auto& pass) { *given(scale, "scale") = pass.loss_scale_on_device(); });
}
shardopt_status shardopt_gradient(shardopt_optimizer* optimizer, size_t tensor, int zeroed, void** gradient) {
  return with_pass(optimizer, [&](auto& pass) {
    void*& result = *given(gradient, "gradient");
    result = pass.gradients(optimizer->real.model()[{tensor}].unit,
                            zeroed != 0 ? Contents::Zeros : Contents::Unspecified)[TensorId{tensor}]
                 .data;
  });
}
shardopt_status shardopt_push(shardopt_optimizer* optimizer, size_t tensor, const void* gradient, size_t count) {
  return with_pass(optimizer, [&](auto& pass) {
    const Format format = optimizer->real.layout().formats_of(optimizer->real.model()[{tensor}]).gradient;
    pass.push(TensorId{tensor},
              ConstElements{static_cast<const std::byte*>(count > 0 ? given(gradient, "gradient") : gradient), count,
                            format});
  });
}
shardopt_status shardopt_done(shardopt_optimizer* optimizer, size_t unit) {
  return with_pass(optimizer, [&](auto& pass) { pass.done(unit); });
}
shardopt_status shardopt_finish(shardopt_optimizer* optimizer) {
  return with_pass(optimizer, [&](auto& pass) { pass.finish(); });
}

shardopt_status shardopt_step(shardopt_optimizer* optimizer, const double* divisor, void* stream,
                              shardopt_report* report) {
  return with(optimizer, [&](AnyOptimizer& real) {
    const StepReport step = real.step({step_options(divisor).divisor, optimizer->overlaps_steps}, stream);
    if (report != nullptr) *report = {step.applied() ? 1 : 0, step.gradient_norm(), step.loss_scale(), step.steps()};
  });
}
shardopt_status shardopt_gradient_norm(shardopt_optimizer* optimizer, const double* divisor, double* norm) {
  return with(optimizer, [&](AnyOptimizer& real) {
    double& result = *given(norm, "norm");
    result = real.gradient_norm(step_options(divisor));
  });
}
shardopt_status shardopt_discard_step(shardopt_optimizer* optimizer) {
  return with(optimizer, [&](AnyOptimizer& real) { real.discard_step(); });
}

shardopt_status shardopt_read(shardopt_optimizer* optimizer, size_t tensor, shardopt_field field, size_t first,
                              float* values, size_t count) {
  return with(optimizer, [&](AnyOptimizer& real) {
    real.read(TensorId{tensor}, field_of(field), first, {count > 0 ? given(values, "values") : values, count});
  });
}
shardopt_status shardopt_write(shardopt_optimizer* optimizer, size_t tensor, shardopt_field field, size_t first,
                               const float* values, size_t count, void* stream) {
  return with(optimizer, [&](AnyOptimizer& real) {
    real.write(TensorId{tensor}, field_of(field), first, {count > 0 ? given(values, "values") : values, count}, stream);
  });
}

#ifdef SHARDOPT_C_CHECKPOINTS
shardopt_status shardopt_prepare_saving(shardopt_optimizer* optimizer, const char* run) {
  return with(optimizer, [&](AnyOptimizer& real) { prepare_saving(real, given(run, "run")); });
}
shardopt_status shardopt_save(shardopt_optimizer* optimizer, const char* run, const char* metadata, size_t keep_last) {
  return with(optimizer, [&](AnyOptimizer& real) {
    SaveOptions options{.metadata = metadata != nullptr ? metadata : ""};
    if (keep_last != 0) options.keep_last = keep_last;
    save_checkpoint(real, given(run, "run"), options);
  });
}
shardopt_status shardopt_load(shardopt_optimizer* optimizer, const char* path, void* stream, const char** metadata) {
  return with(optimizer, [&](AnyOptimizer& real) {
    const RankMetadata all = load_checkpoint(real, given(path, "path"), {.stream = stream}).metadata;
    const Json first = all.empty() ? Json("") : all[0];
    optimizer->metadata = first.is_string() ? first.get<std::string>() : first.dump();
    if (metadata != nullptr) *metadata = optimizer->metadata.c_str();
  });
}
#else
shardopt_status shardopt_prepare_saving(shardopt_optimizer*, const char*) {
  return not_compiled("SHARDOPT_C_CHECKPOINTS");
}
shardopt_status shardopt_save(shardopt_optimizer*, const char*, const char*, size_t) {
  return not_compiled("SHARDOPT_C_CHECKPOINTS");
}
shardopt_status shardopt_load(shardopt_optimizer*, const char*, void*, const char**) {
  return not_compiled("SHARDOPT_C_CHECKPOINTS");
}
#endif
