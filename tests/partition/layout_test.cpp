#include <shardopt/partition/layout.hpp>

#include "support/checks.hpp"
#include "support/scenario.hpp"

using namespace testing;

namespace {

/// Whether the ranks' ranges, taken in order, cover each tensor once, and all start on granules.
bool has_one_owner_for_each_element(const Model& model, const Layout& layout) {
  std::vector<std::size_t> covered(model.tensors().size());
  for (std::size_t bucket = 0; bucket < layout.buckets().size(); ++bucket) {
    const Bucket& cut = layout.buckets()[bucket];
    if (cut.elements > layout.bucket_elements() || cut.shard_elements * layout.ranks() != cut.elements) return false;
    for (std::size_t rank = 0; rank < layout.ranks(); ++rank) {
      for (const OwnedRange& range : layout.owned(bucket, rank)) {
        const std::size_t in_block = layout.shard_start(bucket, rank) + range.offset;
        if (range.first != covered[range.tensor.index] || range.offset + range.count > cut.shard_elements ||
            in_block != layout.placement(range.tensor).offset + range.first || in_block % kGranule != 0 ||
            layout.bucket_at(range.tensor, range.first) != bucket) {
          return false;
        }
        covered[range.tensor.index] += range.count;
      }
    }
  }
  for (std::size_t index = 0; index < covered.size(); ++index) {
    if (covered[index] != model.elements({index})) return false;
  }
  return true;
}

}  // namespace

TEST_CASE("each element has one owner, at every small size and world size") {
  int layouts = 0;
  for (std::size_t size = 0; size <= 200; ++size) {
    for (std::size_t ranks = 1; ranks <= 17; ++ranks, ++layouts) {
      const Model model = model_of({size});
      CHECK(has_one_owner_for_each_element(model, Layout(model, {.ranks = ranks, .bucket_elements = 100})));
    }
  }
  CHECK(layouts == 201 * 17);
  const Model model = model_of({266'240});
  CHECK(has_one_owner_for_each_element(model, Layout(model, {.ranks = 768})));
}

TEST_CASE("each element of a random model has one owner") {
  for (std::uint64_t seed = 0; seed < 200; ++seed) {
    const Scenario scenario(seed);
    const Layout layout(scenario.model, {1 + seed % 9, Bf16::kFormats, scenario.options.bucket_elements});
    CHECK(has_one_owner_for_each_element(scenario.model, layout));
  }
}

TEST_CASE("offsets past 2^31 are exact") {
  Model model;
  const TensorId large = model.add({.name = "large", .shape = {65536, 32769}});
  const TensorId small = model.add({.name = "small", .shape = {3}});
  for (const std::size_t ranks : {1U, 3U}) {
    for (const std::size_t bucket : {std::size_t{1} << 22, std::size_t{1} << 40}) {
      const Layout layout(model, {.ranks = ranks, .bucket_elements = bucket});
      CHECK(layout.placement(large).elements == 2'147'549'184);
      CHECK(layout.placement(small).offset == 2'147'549'184);
      CHECK(has_one_owner_for_each_element(model, layout));
    }
  }
}

TEST_CASE("small units share a bucket, a large one spans several, and kinds stay apart") {
  Model model = model_of({32, 32, 500, 32});
  model.add({.name = "norm", .shape = {4}, .unit = 1, .keep_fp32 = true});
  const Layout layout(model, {.ranks = 2, .formats = Bf16::kFormats, .bucket_elements = 128});
  CHECK(layout.placement(kA).block == layout.placement(kB).block);
  CHECK(layout.blocks_of(1).size() == 2);
  const Block& large = layout.blocks()[layout.placement(kC).block];
  CHECK(large.end_bucket - large.first_bucket == 4);
  CHECK(large.tensors.size() == 1);
}

TEST_CASE("a model refuses what it cannot hold, and stays as it was") {
  Model model = model_of({4});
  CHECK_FAILS(ConfigError, "already has a tensor named \"a\"", model.add({.name = "a"}));
  CHECK_FAILS(ConfigError, "already has a tensor named \"a\"", model.tie("a", kA));
  CHECK_FAILS(ConfigError, "needs a name", model.add({}));
  CHECK_FAILS(ConfigError, "declares 0 contributions", model.add({.name = "b", .contributions = 0}));
  CHECK_FAILS(ConfigError, "past the limit", model.add({.name = "b", .unit = SIZE_MAX}));
  CHECK_FAILS(ConfigError, "past the limit", model.add({.name = "b", .shape = {1UL << 32, 1UL << 32}}));
  CHECK_FAILS(ConfigError, "past the limit", model.add({.name = "b", .shape = {Model::kMaxElements}}));
  CHECK_FAILS(UsageError, "there is no tensor 1", model.tie("b", kB));
  CHECK_FAILS(UsageError, "there is no unit 1", model.keep_resident(1));
  CHECK(model.add({.name = "b", .shape = {1UL << 40}}) == kB);
  CHECK(model.total_elements() == 4 + (1UL << 40));
  CHECK_FAILS(ConfigError, "makes more than", Layout(model, {.bucket_elements = 32}));
}
