#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <shardopt/engine/channel.hpp>
#include <shardopt/engine/engine.hpp>
#include <shardopt/engine/gradient_reducer.hpp>
#include <shardopt/engine/group_table.hpp>
#include <shardopt/engine/introductions.hpp>
#include <shardopt/kernels/verdict.hpp>

namespace shardopt::detail {

/// Has the device decide each step from all ranks' ballots, and brings the decisions back when they are wanted.
class Verdict {
 public:
  /// What an update reads.
  struct Tables {
    const kernels::Decision* decision;
    const kernels::TensorRecord* tensors;
    const std::byte* coefficients;
  };

  Verdict(Channel& channel, const Model& model, const StoragePlan& plan, const kernels::VerdictRules& rules,
          const Introductions& introductions)
      : channel_(channel),
        plan_(plan),
        rules_(rules),
        model_history_(introductions.model_identity),
        speaks_for_its_part_(introductions.speaks_for_its_part),
        device_(channel.backend(), plan.verdict.bytes, Placing::Device, "the verdict"),
        pinned_(channel.backend(), StoragePlan::kMailboxes * plan.mailbox.bytes, channel.host_placing(), "the verdict"),
        mirror_(channel.backend(), plan.mirror_bytes, channel.host_placing(), "the verdict") {
    for (std::size_t index = 0; index < StoragePlan::kMailboxes; ++index) {
      mailboxes_.emplace_back(channel.backend(), pinned_.at(index * plan.mailbox.bytes));
    }
    device_.zero();
    if (rules.scales_loss) latest_.ledger.scaler.scale = rules.scaling.initial;
    channel.copy_and_wait(decision(), &latest_, sizeof latest_);
    std::vector<kernels::TensorRecord> records;
    for (const TensorSpec& spec : model.tensors()) records.push_back({.group = static_cast<std::uint32_t>(spec.group)});
    channel.copy_and_wait(tensors(), records.data(), records.size() * sizeof(kernels::TensorRecord));
  }
  Verdict(const Verdict&) = delete;
  Verdict& operator=(const Verdict&) = delete;

  // Reports may outlive the optimizer.
  ~Verdict() {
    while_tearing_down([&] { latest(); });
  }

  // These point into device memory.
  [[nodiscard]] kernels::ExactSum* squares() const { return part<kernels::ExactSum>(StoragePlan::kSquares); }
  [[nodiscard]] kernels::ExactSum* spare_squares() const { return part<kernels::ExactSum>(StoragePlan::kSpareSquares); }
  [[nodiscard]] kernels::Decision* decision() const { return part<kernels::Decision>(StoragePlan::kDecision); }
  [[nodiscard]] kernels::TensorRecord* tensors() const { return part<kernels::TensorRecord>(StoragePlan::kRecords); }
  [[nodiscard]] std::byte* coefficients() const { return part<std::byte>(StoragePlan::kCoefficients); }

  [[nodiscard]] Tables on_device() const { return {decision(), tensors(), coefficients()}; }

  /// Waits for all of the engine's work.
  Tables bring_to_host() {
    channel_.copy_and_wait(mirror_.at(), decision(), plan_.mirror_bytes);
    const auto offset = [&](StoragePlan::VerdictPart which) {
      return plan_.verdict.offsets[which] - plan_.verdict.offsets[StoragePlan::kDecision];
    };
    return {mirror_.at<kernels::Decision>(), mirror_.at<kernels::TensorRecord>(offset(StoragePlan::kRecords)),
            mirror_.at(offset(StoragePlan::kCoefficients))};
  }

  PendingDecision decide(const Window& window, const GroupTable& groups, std::optional<double> divisor,
                         kernels::Commit commit) {
    Mailbox& mailbox = free_mailbox();
    if (plan_.groups_bytes > 0) {
      std::byte* mailed = mailbox.memory + plan_.mailbox.offsets[StoragePlan::kMailedGroups];
      groups.encode(mailed);
      channel_.backend().copy(part<std::byte>(StoragePlan::kGroups), mailed, plan_.groups_bytes, channel_.stream());
    }
    vote(mailbox, window, Purpose::Verdict, divisor, groups.hash(), commit);
    return mailbox.decision;
  }

  /// What a step would find, with nothing committed. Waits. For Purpose::StateAccess, only this part of the model takes
  /// part.
  kernels::Decision measure(const Window& window, Purpose purpose, std::optional<double> divisor) {
    vote(free_mailbox(), window, purpose, divisor, 0, kernels::Commit::Nothing);
    return latest();
  }

  /// Waits.
  [[nodiscard]] std::vector<kernels::TensorRecord> fetch_records(std::size_t first, std::size_t count) const {
    std::vector<kernels::TensorRecord> records(count);
    channel_.copy_and_wait(records.data(), tensors() + first, count * sizeof(kernels::TensorRecord));
    return records;
  }

  /// The loss scale is taken only if both sides have one, and then within this side's limits.
  void restore(kernels::Ledger ledger, bool has_loss_scale, std::span<const kernels::TensorRecord> records) {
    ledger.scaler.scale = std::clamp(ledger.scaler.scale, rules_.scaling.minimum, rules_.scaling.maximum);
    if (const kernels::LossScaler own = latest().ledger.scaler; !has_loss_scale || !rules_.scales_loss)
      ledger.scaler = own;
    latest_ = {.ledger = ledger};
    faulty_ = {};
    saved_step_ = ledger.steps;
    common_saved_step_ = 0;
    channel_.copy_and_wait(decision(), &latest_, sizeof latest_);
    channel_.copy_and_wait(tensors(), records.data(), records.size() * sizeof(kernels::TensorRecord));
  }

  /// Any thread may call it, once a checkpoint of this part of the model is published.
  void record_saved_step(std::uint64_t step) { saved_step_ = step; }
  /// Waits. The newest step that every part of the model is known to have saved or loaded, or 0.
  std::uint64_t get_common_saved_step() {
    latest();
    return common_saved_step_;
  }

  void wait_for(const PendingDecision& pending) {
    while (!pending->has_value()) collect_next();
  }
  const kernels::Decision& latest() {
    while (collected_ < sent_) collect_next();
    return latest_;
  }
  void collect_arrived() {
    while (collected_ < sent_ && mailbox(collected_).arrived.is_passed()) collect_next();
  }

  /// Throws the first fault that has reached the host since the last one was thrown. Ranks learn of it at different
  /// times, so call this only where an exception leaves no collective unmade.
  void raise_fault() {
    const kernels::Decision decision = std::exchange(faulty_, {});
    if (decision.fault == kernels::Fault::SettingsDiffer) {
      throw MismatchError(
          {"a step was skipped, because ", dissenters(decision), " have different group settings or divisors"});
    }
    if (decision.fault == kernels::Fault::ProgressDiffers) {
      throw MismatchError(
          {"a step was skipped, because the parts of the model differ in their steps or loss scale; load the same step "
           "in all"});
    }
    if (decision.fault == kernels::Fault::ScaleAtMinimum) {
      throw StalledError({"gradients are not finite even at the minimum loss scale of ", rules_.scaling.minimum});
    }
    if (decision.fault == kernels::Fault::TooManySkips) {
      throw StalledError({decision.ledger.consecutive_skips, " steps in a row were skipped, the last because ",
                          describe(decision.outcome), "; max_consecutive_skips is ", rules_.max_consecutive_skips});
    }
  }

 private:
  using Round = kernels::Tally::Round;

  static constexpr double kSumOfWeights = -1;

  /// Pinned memory for one vote's way to the device and its decision's way back.
  struct Mailbox {
    Mailbox(Backend& backend, std::byte* pinned) : memory(pinned), arrived(backend) {}

    std::byte* memory;
    Fence arrived;
    PendingDecision decision = std::make_shared<PendingDecision::element_type>();
  };

  template <class T>
  [[nodiscard]] T* part(StoragePlan::VerdictPart which) const {
    return device_.at<T>(plan_.verdict.offsets[which]);
  }
  Mailbox& mailbox(std::uint64_t serial) { return mailboxes_[serial % StoragePlan::kMailboxes]; }
  [[nodiscard]] std::byte* mailed_decision(const Mailbox& mailbox) const {
    return mailbox.memory + plan_.mailbox.offsets[StoragePlan::kMailedDecision];
  }

  Mailbox& free_mailbox() {
    if (sent_ - collected_ == StoragePlan::kMailboxes) collect_next();
    Mailbox& next = mailbox(sent_);
    // A report that the user keeps owns its decision from here on.
    if (next.decision.use_count() > 1) next.decision = std::make_shared<PendingDecision::element_type>();
    next.decision->reset();
    return next;
  }

  void cast_ballot(Mailbox& mailbox, const Window& window, std::optional<double> divisor, std::uint64_t settings) {
    std::fill_n(mailbox.memory, plan_.ballot_bytes, std::byte{});
    auto* ballot = new (mailbox.memory) kernels::Ballot{{},
                                                        window.weight,
                                                        divisor.value_or(kSumOfWeights),
                                                        channel_.history(),
                                                        settings,
                                                        model_history_,
                                                        speaks_for_its_part_};
    ballot->saved_step = saved_step_;
    ballot->has_any_gradient = plan_.gradients.parts.bytes == 0;  // where none is possible, none is missing
    for (std::size_t tensor = 0; tensor < window.has_gradient.size(); ++tensor) {
      if (window.has_gradient[tensor]) ballot->set_has_gradient(tensor);
    }
    auto* own = part<std::byte>(StoragePlan::kBallot);
    channel_.backend().copy(own, mailbox.memory, plan_.ballot_bytes, channel_.stream());
    channel_.backend().copy(own, squares(), sizeof(kernels::ExactSum), channel_.stream());
    if (channel_.backend().verdict() == nullptr) return;
    channel_.backend().copy(own + offsetof(kernels::Ballot, ledger), &decision()->ledger, sizeof(kernels::Ledger),
                            channel_.stream());
  }

  void tally(Round round, Backend& group, const Label& label) {
    if (group.size() == 1) return;
    const bool has_presence = round == Round::Shards || round == Round::Replicas;
    const kernels::Tally kernel{
        .round = round,
        .own = part<kernels::Ballot>(StoragePlan::kBallot),
        .ballots = part<std::byte>(StoragePlan::kBallots),
        .ballot_bytes = has_presence ? plan_.ballot_bytes : round_up(sizeof(kernels::Ballot), kAlignment),
        .count = group.size(),
        .presence_words = has_presence ? kernels::Ballot::presence_words(plan_.layout.tensor_count()) : 0};
    const Transfer transfer{label, part<std::byte>(StoragePlan::kBallot), part<std::byte>(StoragePlan::kBallots),
                            kernel.ballot_bytes};
    // Or a gather that fails would leave the last round's ballots, which agree.
    if (round != Round::Shards)
      channel_.backend().zero(transfer.receive, kernel.count * kernel.ballot_bytes, channel_.stream());
    if (const bool* flag = group.get_abort_flag())
      channel_.backend().copy(&kernel.own->has_aborted, flag, sizeof *flag, channel_.stream());
    if (&group == &channel_.backend()) {
      group.all_gather(transfer);
    } else {
      channel_.detour(group, [&](Stream /*stream*/) { group.all_gather(transfer); });
    }
    channel_.backend().launch(kernel, channel_.stream());
  }

  void vote(Mailbox& mailbox, const Window& window, Purpose purpose, std::optional<double> divisor,
            std::uint64_t settings, kernels::Commit commit) {
    Backend& backend = channel_.backend();
    const Label label = channel_.next_label(purpose == Purpose::Verdict ? purpose : Purpose::Norm);
    const bool asks_other_parts = backend.verdict() != nullptr && purpose != Purpose::StateAccess;
    if (asks_other_parts) model_history_ = extend_hash(model_history_, static_cast<std::uint64_t>(purpose));
    cast_ballot(mailbox, window, divisor, settings);
    tally(Round::Shards, backend, label);
    if (backend.replicas() != nullptr) {
      tally(Round::Replicas, *backend.replicas(), label);
      tally(Round::Faults, backend, label);
    }
    if (asks_other_parts) tally(Round::Parts, *backend.verdict(), {.purpose = purpose, .history = model_history_});
    backend.launch(kernels::Decide{.ballot = part<kernels::Ballot>(StoragePlan::kBallot),
                                   .rules = rules_,
                                   .commit = commit,
                                   .decision = decision(),
                                   .tensors = tensors(),
                                   .tensor_count = plan_.layout.tensor_count(),
                                   .groups = part<std::byte>(StoragePlan::kGroups),
                                   .coefficients = coefficients()},
                   channel_.stream());
    backend.copy(mailed_decision(mailbox), decision(), sizeof(kernels::Decision), channel_.stream());
    mailbox.arrived.move_to(channel_.stream());
    ++sent_;
  }

  [[nodiscard]] std::string dissenters(const kernels::Decision& decision) const {
    if (decision.dissenter == kernels::Ballot::kFarAway) return "replicas or parts of the model";
    return join({"ranks ", channel_.rank(), " and ", decision.dissenter});
  }

  void collect_next() {
    const Mailbox& oldest = mailbox(collected_);
    oldest.arrived.wait_on_host();
    std::memcpy(&latest_, mailed_decision(oldest), sizeof latest_);
    *oldest.decision = latest_;
    ++collected_;
    if (latest_.saved_step != 0) common_saved_step_ = latest_.saved_step;
    if (faulty_.fault == kernels::Fault::None) faulty_ = latest_;
    if (latest_.fault == kernels::Fault::Aborted) {
      channel_.backend().abort(join({"a step was refused, because one of ", dissenters(latest_), " has aborted"}));
      channel_.backend().poll();
    }
    if (latest_.fault != kernels::Fault::Diverged) return;
    const std::string cause =
        join({"ranks make different calls: ", dissenters(latest_), " reached the verdict by different collectives"});
    channel_.backend().abort(cause);
    throw MismatchError({cause});
  }

  Channel& channel_;
  const StoragePlan& plan_;
  kernels::VerdictRules rules_;
  std::uint64_t model_history_;
  bool speaks_for_its_part_;
  Buffer device_;
  Buffer pinned_;
  Buffer mirror_;
  std::deque<Mailbox> mailboxes_;
  std::uint64_t sent_ = 0;
  std::uint64_t collected_ = 0;
  std::atomic<std::uint64_t> saved_step_ = 0;
  std::uint64_t common_saved_step_ = 0;
  kernels::Decision latest_;
  kernels::Decision faulty_;
};

}  // namespace shardopt::detail
