#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include <shardopt/cuda.hpp>

namespace bench {

using namespace shardopt;

/// Times work on a stream of its own, with events.
class Stopwatch {
 public:
  static constexpr std::size_t kWarmUps = 3;

  Stopwatch(CudaDevice& device, int repeats) : device_(device), repeats_(static_cast<std::size_t>(repeats)) {}

  [[nodiscard]] CudaDevice& device() const { return device_; }
  [[nodiscard]] Stream stream() const { return stream_; }

  /// From an idle GPU, so that the host's share of the work counts.
  void start() {
    device_.record(start_, stream_);
    device_.synchronize(start_);
    device_.record(start_, stream_);
  }

  /// The median time from `start`, which `work` calls, to the end of the work.
  template <class Work>
  double measure_milliseconds(const Work& work) {
    std::vector<float> times(kWarmUps + repeats_);
    for (float& milliseconds : times) {
      work();
      device_.record(end_, stream_);
      device_.synchronize(end_);
      CudaDevice::check(cudaEventElapsedTime(&milliseconds, native(start_), native(end_)), "cudaEventElapsedTime");
    }
    std::sort(times.begin() + kWarmUps, times.end());
    return times[kWarmUps + repeats_ / 2];
  }

  /// In GB/s, for a `launch` that reads and writes `bytes` in all.
  template <class Launch>
  double measure_bandwidth(std::size_t bytes, const Launch& launch) {
    const double milliseconds = measure_milliseconds([&] {
      start();
      launch();
    });
    return static_cast<double>(bytes) / milliseconds / 1e6;
  }

 private:
  static cudaEvent_t native(Event event) { return static_cast<cudaEvent_t>(event.handle); }
  static Event create_timing_event() {
    cudaEvent_t event = nullptr;
    CudaDevice::check(cudaEventCreateWithFlags(&event, cudaEventDefault), "cudaEventCreateWithFlags");
    return {event};
  }

  CudaDevice& device_;
  std::size_t repeats_;
  detail::Owned<Stream, CudaDevice> stream_{device_, device_.create_stream()};
  detail::Owned<Event, CudaDevice> start_{device_, create_timing_event()}, end_{device_, create_timing_event()};
};

}  // namespace bench
