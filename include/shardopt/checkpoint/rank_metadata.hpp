#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include <shardopt/checkpoint/metadata.hpp>
#include <shardopt/checkpoint/safetensors.hpp>

namespace shardopt {

/// A checkpoint's metadata by saving rank, used like a `std::vector<Json>`. A large value has a file of its own, which
/// is read at its first use. Copies share their values, and threads may read them concurrently.
class RankMetadata {
 public:
  using value_type = Json;
  using iterator = std::vector<Json>::iterator;
  using const_iterator = std::vector<Json>::const_iterator;

  RankMetadata() = default;
  /// `files` has the ranks whose element of `values` is still to be read.
  explicit RankMetadata(std::vector<Json> values,
                        std::map<std::size_t, std::pair<Path, detail::FileRecord>> files = {}) {
    state_->values = std::move(values);
    state_->unread_files = std::move(files);
  }
  // There is no move, which would leave `state_` null.
  RankMetadata(const RankMetadata&) = default;
  RankMetadata& operator=(const RankMetadata&) = default;
  ~RankMetadata() = default;

  [[nodiscard]] std::size_t size() const { return state_->values.size(); }
  [[nodiscard]] bool empty() const { return state_->values.empty(); }

  /// Throws a CheckpointError if the rank's file is damaged, and an IoError if it has been removed since the load.
  Json& at(std::size_t rank) const {  // NOLINT(modernize-use-nodiscard): a caller may only check the file
    const std::lock_guard lock(state_->mutex);
    if (state_->unread_files.contains(rank)) read_file(rank);
    return state_->values.at(rank);
  }
  Json& operator[](std::size_t rank) const { return at(rank); }
  [[nodiscard]] Json& front() const { return at(0); }
  [[nodiscard]] Json& back() const { return at(size() - 1); }

  // These read every rank's value.
  std::vector<Json>& read_all() const {  // NOLINT(modernize-use-nodiscard): a caller may only check the files
    const std::lock_guard lock(state_->mutex);
    while (!state_->unread_files.empty()) read_file(state_->unread_files.begin()->first);
    return state_->values;
  }
  [[nodiscard]] iterator begin() const { return read_all().begin(); }
  [[nodiscard]] iterator end() const { return state_->values.end(); }
  operator std::vector<Json>() const { return read_all(); }  // a reference could outlive a temporary report
  bool operator==(const RankMetadata& other) const { return read_all() == other.read_all(); }
  bool operator==(const std::vector<Json>& other) const { return read_all() == other; }

 private:
  struct State {
    std::mutex mutex;
    std::vector<Json> values;
    std::map<std::size_t, std::pair<Path, detail::FileRecord>> unread_files;
  };

  // The caller holds the lock.
  void read_file(std::size_t rank) const {
    const auto& [path, record] = state_->unread_files.at(rank);
    const std::string text = detail::read_text(path, detail::kMaxMetadataBytes);
    if (detail::FileRecord{text.size(), detail::checksum_of(text)} != record)
      throw CheckpointError({path.string(), " is damaged: its size or checksum is not the one in the manifest"});
    state_->values.at(rank) = detail::about(path, [&] { return detail::parse_json(text); });
    state_->unread_files.erase(rank);
  }

  std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace shardopt
