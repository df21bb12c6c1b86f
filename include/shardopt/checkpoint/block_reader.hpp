#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstring>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <shardopt/checkpoint/safetensors.hpp>
#include <shardopt/device/thread_pool.hpp>
#include <shardopt/kernels/cpu/isa.hpp>
#include <shardopt/kernels/cpu/uncached.hpp>

namespace shardopt::detail {

/// Elements of a tensor that lie end to end in a file.
struct ElementRun {
  std::size_t tensor, first;
  ByteRange bytes;
  std::optional<Format> format;  ///< without one, each byte counts as an element

  [[nodiscard]] std::size_t get_element_bytes() const { return format ? size_of(*format) : 1; }

  /// How many of the elements start before an offset in the file.
  [[nodiscard]] std::size_t count_before(std::size_t offset) const {
    return divide_up(std::clamp(offset, bytes.begin, bytes.end) - bytes.begin, get_element_bytes());
  }

  /// The elements that start within `range`.
  [[nodiscard]] ElementRun clip(ByteRange range) const {
    const std::size_t low = count_before(range.begin), high = count_before(range.end);
    return {tensor,
            first + low,
            {bytes.begin + low * get_element_bytes(), bytes.begin + high * get_element_bytes()},
            format};
  }
};

/// What is wanted of one file, and all that reading it needs to know of the header.
struct Excerpt {
  Path path;
  FileRecord record;
  std::size_t field;
  std::size_t start;             ///< of the first block; it is aligned
  std::string checksums;         ///< of the blocks; if empty, only the pages that the runs touch are read
  std::vector<ElementRun> runs;  ///< in order and apart

  /// Where each block that the runs touch starts.
  [[nodiscard]] std::vector<std::size_t> blocks() const {
    std::vector<std::size_t> starts;
    for (const ElementRun& run : runs) {
      for (std::size_t at = start + (run.bytes.begin - start) / kBlockBytes * kBlockBytes; at < run.bytes.end;
           at += kBlockBytes) {
        if (starts.empty() || starts.back() < at) starts.push_back(at);
      }
    }
    return starts;
  }
};

/// Is given parts of the runs, aligned, in any order and on any thread, but one at a time.
using ElementVisitor = std::function<void(std::size_t field, std::size_t tensor, std::size_t first, ConstElements)>;
/// The same, for a tensor whose dtype is not a Format. `offset` counts bytes in the tensor.
using ByteVisitor = std::function<void(std::size_t tensor, std::size_t offset, std::span<const std::byte>)>;

/// Reads the blocks that some excerpts touch, past the page cache. Each of its threads reads a block, checks it and
/// hands it over while it is still in that core's cache, so the disk never waits for a slower block.
class BlockReader {
 public:
  static void read(std::span<const Excerpt> excerpts, const ElementVisitor& visit,
                   const ByteVisitor& visit_bytes = {}) {
    std::size_t blocks = 0;
    for (const Excerpt& excerpt : excerpts) blocks += excerpt.blocks().size();
    BlockReader reader(blocks, std::any_of(excerpts.begin(), excerpts.end(), is_misaligned), visit, visit_bytes);
    for (const Excerpt& excerpt : excerpts) reader.read_file(excerpt);
  }

 private:
  static constexpr std::size_t kMaxThreads = 8;

  // An element that crosses into the next block needs room for that one too.
  BlockReader(std::size_t blocks, bool may_cross, const ElementVisitor& visit, const ByteVisitor& visit_bytes)
      : visit_(visit),
        visit_bytes_(visit_bytes),
        threads_(std::clamp<std::size_t>(blocks, 1, kMaxThreads)),
        blocks_per_thread_(may_cross ? 2 : 1) {}

  static bool is_misaligned(const Excerpt& excerpt) {
    return std::any_of(excerpt.runs.begin(), excerpt.runs.end(),
                       [](const ElementRun& run) { return run.bytes.begin % run.get_element_bytes() != 0; });
  }

  void read_file(const Excerpt& excerpt) {
    const RawSafetensorsFile opened(excerpt.path);
    if (opened.record != excerpt.record) throw CheckpointError({excerpt.path.string(), " changed while it was read"});
    opened.file.set_direct(true);
    const std::vector<std::size_t> blocks = excerpt.blocks();
    std::atomic<std::size_t> next = 0;
    pool_.run(threads_, [&](std::size_t thread) {
      std::unique_lock turn(mutex_, std::defer_lock);
      try {
        for (std::size_t index = next++; index < blocks.size(); index = next++)
          read_block(opened.file, excerpt, blocks[index], memory_.block(thread * blocks_per_thread_), turn);
      } catch (...) {
        next = blocks.size();
        if (!turn.owns_lock()) turn.lock();  // if the visitor threw, nobody has had a turn since
        if (!failure_) failure_ = std::current_exception();
      }
    });
    if (failure_) std::rethrow_exception(failure_);
  }

  // What to read for the elements of `runs` that start in `block`. The last of them may end in the next block.
  static std::vector<ByteRange> plan_reads(std::span<const ElementRun> runs, ByteRange block, bool has_checksums) {
    if (has_checksums)
      return {{block.begin, block.end + (runs.back().clip(block).bytes.end > block.end ? kBlockBytes : 0)}};
    std::vector<ByteRange> pages;
    for (const ElementRun& run : runs) {
      const ByteRange bytes = run.clip(block).bytes;
      if (bytes.begin == bytes.end) continue;
      const std::size_t first_page = bytes.begin / kFileAlignment * kFileAlignment;
      if (pages.empty() || pages.back().end < first_page) pages.push_back({first_page, first_page});
      pages.back().end = round_up(bytes.end, kFileAlignment);
    }
    return pages;
  }

  // Hands over the elements that start in the block.
  void read_block(const InputFile& file, const Excerpt& excerpt, std::size_t begin, std::byte* buffer,
                  std::unique_lock<std::mutex>& turn) {
    const std::size_t end = begin + kBlockBytes;
    const auto first = std::partition_point(excerpt.runs.begin(), excerpt.runs.end(),
                                            [&](const ElementRun& run) { return run.bytes.end <= begin; });
    const auto last =
        std::partition_point(first, excerpt.runs.end(), [&](const ElementRun& run) { return run.bytes.begin < end; });
    std::vector<std::span<std::byte>> filled;
    for (const ByteRange range : plan_reads({first, last}, {begin, end}, !excerpt.checksums.empty())) {
      filled.emplace_back(buffer + (range.begin - begin), std::min(range.end, file.bytes) - range.begin);
      file.read(range.begin, filled.back());
      check(excerpt, range.begin, filled.back());
    }

    turn.lock();
    for (auto run = first; run != last && !failure_; ++run) {
      const ElementRun part = run->clip({begin, end});
      const std::size_t count = (part.bytes.end - part.bytes.begin) / part.get_element_bytes();
      if (count == 0) continue;
      std::byte* const found = buffer + (part.bytes.begin - begin);
      if (!part.format) {
        if (visit_bytes_) visit_bytes_(part.tensor, part.first, {found, count});
        continue;
      }
      // A file may leave elements misaligned. What lies before them has been handed over, and so can make room.
      const Elements values{found - run->bytes.begin % size_of(*part.format), count, *part.format};
      if (values.data != found) std::memmove(values.data, found, values.bytes());
      visit_(excerpt.field, run->tensor, part.first, values);
    }
    turn.unlock();
    // A virtual disk that does not share this cache takes twice as long to fill lines that are still in it.
    if (!can_evict_) return;
    for (const std::span<std::byte> bytes : filled) kernels::evict(bytes.data(), bytes.size());
  }

  static void check(const Excerpt& excerpt, std::size_t begin, std::span<const std::byte> bytes) {
    if (excerpt.checksums.empty()) return;
    BlockChecksums found;
    found.add(bytes);
    const std::size_t block = (begin - excerpt.start) / kBlockBytes;
    if (std::string_view(excerpt.checksums).substr(block * kChecksumLetters).starts_with(found.take())) return;
    throw CheckpointError({excerpt.path.string(), " is damaged: bytes ", begin, " to ", begin + bytes.size(),
                           " do not match their checksums"});
  }

  const ElementVisitor& visit_;
  const ByteVisitor& visit_bytes_;
  std::size_t threads_, blocks_per_thread_;
  BlockMemory memory_{threads_ * blocks_per_thread_};
  std::mutex mutex_;
  std::exception_ptr failure_;
  bool can_evict_ = CpuFeatures::detect().clflushopt;
  ThreadPool pool_{threads_ - 1};
};

}  // namespace shardopt::detail
