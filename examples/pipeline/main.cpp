// Trains the small GPT as two pipeline stages by two replicas, on four threads. The first stage's embedding is tied to
// the second's head.
#include <array>
#include <condition_variable>
#include <cstdio>
#include <deque>
#include <mutex>

#include "launcher.hpp"
#include "stage.hpp"

namespace {

using namespace shardopt;

constexpr int kReplicas = 2;
constexpr int kMicroBatches = 4;
constexpr gpt::Config kConfig{.blocks = 4};

struct Job {
  launcher::JobFlags flags;
  std::string schedule = "1f1b";
  std::string data = DEFAULT_DATA;
  int steps = 100;
};

/// Stands in for a framework's sends between stages.
class Pipe {
 public:
  void send(std::vector<float> values) {
    const std::lock_guard lock(mutex_);
    queue_.push_back(std::move(values));
    arrived_.notify_one();
  }

  std::vector<float> receive() {
    std::unique_lock lock(mutex_);
    if (!arrived_.wait_for(lock, std::chrono::minutes(1), [&] { return !queue_.empty(); }))
      throw std::runtime_error("the other stage has sent nothing for a minute");
    std::vector<float> values = std::move(queue_.front());
    queue_.pop_front();
    return values;
  }

 private:
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::deque<std::vector<float>> queue_;
};

/// Whether each turn is a forward or a backward pass.
std::string_view turns_of(const std::string& schedule, bool is_last_stage) {
  if (schedule == "gpipe") return "FFFFBBBB";
  return is_last_stage ? "FBFBFBFB" : "FFBFBFBB";
}

class Worker {
 public:
  Worker(const Job& job, const gpt::Corpus& corpus, ThreadCommunicator<>& everyone, ThreadGroup& replicas, Pipe& inbox,
         Pipe& outbox)
      : job_(job),
        corpus_(corpus),
        everyone_(everyone),
        inbox_(inbox),
        outbox_(outbox),
        replicas_(replicas, everyone.rank() % kReplicas),
        stage_(kConfig, everyone.rank() / kReplicas, everyone.size() / kReplicas, kMicroBatches),
        // The state is sharded over a stage's replicas, and all four ranks agree on the norm.
        optimizer_(job.flags.strategy(), stage_.model(), Topology(replicas_).with_verdict(everyone),
                   {.groups = {{.lr = 2e-3, .weight_decay = 0.1}, {.lr = 2e-3}},
                    .max_gradient_norm = 1.0,
                    .offload = {.directory = job.flags.offload_directory}}) {
    stage_.initialize(optimizer_);
  }

  void train() {
    for (int step = 1; step <= job_.steps; ++step) {
      const double loss = run_micro_batches(step);
      if (!stage_.is_first() || !stage_.is_last()) sum_tied_gradients();
      const StepReport report = optimizer_.step();
      const double mean = launcher::ranks_of(replicas_).mean(loss);
      if (everyone_.rank() + 1 == everyone_.size())
        std::printf("step %3d  loss %.6f  gradient norm %.6f\n", step, mean, report.gradient_norm());
    }
  }

 private:
  double run_micro_batches(int step) {
    double loss = 0;
    int forwards = 0, backwards = 0;
    for (const char turn : turns_of(job_.schedule, stage_.is_last())) {
      gpt::Gpt& network = stage_.network(turn == 'F' ? forwards++ : backwards++);
      if (turn == 'F') {
        network.start(corpus_.batch(2, {step, forwards, replicas_.rank()}));
        if (!stage_.is_first()) network.set_activations(inbox_.receive());
        stage_.forward(network, optimizer_);
        if (stage_.is_last()) loss += network.loss() / kMicroBatches;
        if (!stage_.is_last()) outbox_.send(network.activations());
      } else {
        auto pass = optimizer_.begin_backward({.last = backwards == kMicroBatches});
        stage_.is_last() ? network.seed_gradient(pass.loss_scale())
                         : network.set_activation_gradients(inbox_.receive());
        stage_.backward(network, optimizer_, pass);
        if (!stage_.is_first()) outbox_.send(network.activation_gradients());
      }
    }
    return loss;
  }

  // With the same gradient, the two copies stay the same.
  void sum_tied_gradients() {
    std::vector<float> sum = optimizer_.read(Stage::kTied, Field::Gradient);
    outbox_.send(sum);
    const std::vector<float> theirs = inbox_.receive();
    std::transform(sum.begin(), sum.end(), theirs.begin(), sum.begin(), std::plus{});
    optimizer_.write(Stage::kTied, Field::Gradient, sum);
  }

  using Stage = pipeline::Stage;

  const Job& job_;
  const gpt::Corpus& corpus_;
  ThreadCommunicator<>& everyone_;
  Pipe &inbox_, &outbox_;
  ThreadCommunicator<> replicas_;
  Stage stage_;
  AnyOptimizer optimizer_;
};

void run(const Job& job) {
  if (job.schedule != "1f1b" && job.schedule != "gpipe" && job.schedule != "none")
    throw std::runtime_error("--schedule must be 1f1b, gpipe or none");
  if (job.flags.ranks != kReplicas || job.flags.transport != "threads")
    throw std::runtime_error("this example has two threads to a stage");
  const gpt::Corpus corpus(job.data, kConfig.context);
  std::array<ThreadGroup, 2> stages{ThreadGroup(kReplicas), ThreadGroup(kReplicas)};
  std::array<Pipe, 4> inboxes;
  run_ranks(job.schedule == "none" ? kReplicas : 2 * kReplicas, [&](ThreadCommunicator<>& everyone) {
    const auto rank = static_cast<std::size_t>(everyone.rank());
    Worker(job, corpus, everyone, stages[rank / kReplicas], inboxes[rank], inboxes[(rank + kReplicas) % 4]).train();
  });
}

}  // namespace

int main(int argc, char** argv) {
  return launcher::report_errors([&] {
    Job job;
    launcher::parse_flags(argc, argv, "Trains a small GPT as two pipeline stages by two replicas.", job.flags,
                          {{"--schedule", &job.schedule, "1f1b, gpipe, or none for no pipeline"},
                           {"--data", &job.data, "The text"},
                           {"--steps", &job.steps, "Steps to train for"}});
    run(job);
  });
}
