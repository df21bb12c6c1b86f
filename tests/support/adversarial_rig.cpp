#include "adversarial_device.hpp"
#include "run_on_threads.hpp"

namespace testing {
namespace {

/// Lets a rank's communicators share one adversarial device, as they would one GPU.
class SharedDevice {
 public:
  using Options = std::shared_ptr<AdversarialDevice>;
  static constexpr bool kReadsHostMemory = false;

  SharedDevice(Options device, int /*neighbours*/) : real(std::move(device)) {}

  Options real;

  [[nodiscard]] CpuExecutor& executor() const { return real->executor(); }
  [[nodiscard]] void* allocate(std::size_t bytes, Memory kind) const { return real->allocate(bytes, kind); }
  void deallocate(void* memory, std::size_t bytes, Memory kind) const { real->deallocate(memory, bytes, kind); }
  [[nodiscard]] Stream create_stream() const { return real->create_stream(); }
  static Event create_event() { return AdversarialDevice::create_event(); }
  void destroy(auto handle) const { real->destroy(handle); }
  void record(Event event, Stream stream) const { real->record(event, stream); }
  void wait(Stream stream, Event event) const { real->wait(stream, event); }
  [[nodiscard]] bool is_done(Event event) const { return real->is_done(event); }
  void synchronize(Event event) const { real->synchronize(event); }
  void enqueue(Stream stream, const Task& task) const { real->enqueue(stream, task); }
  void copy(void* to, const void* from, std::size_t bytes, Stream stream) const { real->copy(to, from, bytes, stream); }
  void zero(void* to, std::size_t bytes, Stream stream) const { real->zero(to, bytes, stream); }
  template <class... Rule, class Kernel>
  void launch(const Kernel& kernel, Stream stream) const {
    real->launch<Rule...>(kernel, stream);
  }
};

}  // namespace

void run_on_device(const Setup& setup, const std::function<void(Rank&)>& body) {
  const AdversarialDevice::Options options{.seed = setup.seed, .host = {.threads = setup.threads, .isa = setup.isa}};
  run_on_threads<SharedDevice>(
      setup,
      [&](SharedDevice* first) {
        return first != nullptr ? first->real : std::make_shared<AdversarialDevice>(options);
      },
      body);
}

}  // namespace testing
