#include "support/checkpoint_rig.hpp"

using namespace testing;

namespace {

struct Published {
  std::string name;
  Shape shape;
  std::string dtype = "F32";
  float first = 0;
};

/// As other writers make them, with no alignment at all. Values count up from `first`.
void write_model(const Path& path, const std::vector<Published>& tensors) {
  Json header;
  std::string data;
  for (const Published& tensor : tensors) {
    const std::size_t begin = data.size();
    for (const float value : counting(detail::elements_in(tensor.shape), tensor.first)) {
      const std::optional<Format> format = detail::format_of(tensor.dtype);
      if (!format) data += '\1';
      if (format)
        visit_format(*format, [&]<class T>(std::type_identity<T>) {
          const T narrow(value);
          data.append(reinterpret_cast<const char*>(&narrow), sizeof narrow);
        });
    }
    header[tensor.name] = {{"dtype", tensor.dtype}, {"shape", tensor.shape}, {"data_offsets", {begin, data.size()}}};
  }
  const std::uint64_t length = header.dump().size();
  write_file(path, std::string(reinterpret_cast<const char*>(&length), 8) + header.dump() + data);
}

}  // namespace

TEST_CASE("a published model loads from one file or an index, in any dtype and at any alignment") {
  const TemporaryFolder single, sharded;
  const std::vector<Published> tensors{
      {"mask", {3}, "BOOL"}, {"a", {700'001}}, {"b", {200}, "BF16", 1}, {"tied", {1000}, "F16", 2}};
  write_model(single / "model.safetensors", tensors);
  write_model(sharded / "first.safetensors", {tensors[2], tensors[0], tensors[3]});
  write_model(sharded / "second.safetensors", {tensors[1]});
  write_file(
      sharded / "model.safetensors.index.json",
      "\xEF\xBB\xBF"
      R"({"weight_map": {"a": "second.safetensors", "b": "first.safetensors", "mask": "first.safetensors", "tied": "first.safetensors"}})");
  Model model = model_of({700'001, 200, 1000});
  model.tie("tied", kC);
  for (const std::string& path : {single.path(), single / "model.safetensors", sharded.path()}) {
    run({.ranks = 3}, [&](Rank& rank) {
      const auto optimizer = rank.construct(model, {}, Stage::Three, Format::Bf16);
      CHECK(load_pretrained(optimizer->real(), path, {.allow = {.unexpected = true}}).differences.unexpected ==
            std::vector<std::string>{"mask"});
      CHECK((optimizer->read(kA, Field::Master) == counting(700'001)));
      CHECK(optimizer->working_weights(kB) == counting(200, 1));
      CHECK(optimizer->read(kC, Field::Master) == counting(1000, 2));
    });
  }
}

TEST_CASE("missing, unexpected and misshapen tensors are listed in one error, unless they are allowed or renamed") {
  const TemporaryFolder folder;
  write_model(folder / "model.safetensors",
              {{"model.a", {4}}, {"model.b", {2, 2}}, {"model.x", {1}}, {"model.y", {1}}, {"bias", {1}}});
  const Rename rename = [](const std::string& name) { return name.starts_with("model.") ? name.substr(6) : ""; };
  run({}, [&](Rank& rank) {
    const auto optimizer = rank.construct(model_of({4, 4, 4}), {}, Stage::Two, Format::Fp32);
    const auto load = [&](Tolerance allow) {
      return load_pretrained(optimizer->real(), folder.path(), {.allow = allow, .rename = rename});
    };
    CHECK_FAILS(CheckpointError,
                "does not fit the model:\n  1 missing: c\n  2 unexpected: model.x model.y\n  1 misshapen: b ([2, 2] "
                "there, [4] here)",
                load({}));
    CHECK_FAILS(CheckpointError, "model:\n  1 misshapen", load({.missing = true, .unexpected = true}));
    CHECK_FAILS(UsageError, "a load that leaves tensors out needs weights", load({true, true, true}));
    CHECK_FAILS(CheckpointError, R"(are both renamed to "a")",
                load_pretrained(optimizer->real(), folder.path(), {.rename = [](const auto&) { return "a"; }}));
    optimizer->initialize([](TensorId, std::size_t) { return 9.0F; });
    CHECK(load({true, true, true}).differences.misshapen == std::vector<std::string>{"b"});
    CHECK(optimizer->working_weights(kA) == counting(4));
    CHECK(all_equal(optimizer->working_weights(kB), 9));
  });
}

TEST_CASE("a published model that is damaged or hostile is refused, and no state changes") {
  const TemporaryFolder folder;
  const auto check = [&](const std::string& name, const char* cause) {
    run({}, model_of({4}), {}, [&](Optimizer& optimizer, int /*rank*/) {
      CHECK_FAILS(CheckpointError, cause, load_pretrained(optimizer.real(), folder / name));
      CHECK(all_equal(optimizer.working_weights(kA), 1));
    });
  };
  const auto check_header = [&](const std::string& header, std::size_t data_bytes, const char* cause) {
    const std::uint64_t length = header.size();
    write_file(folder / "bad",
               std::string(reinterpret_cast<const char*>(&length), 8) + header + std::string(data_bytes, '\0'));
    check("bad", cause);
  };
  check("", "model.safetensors: No such file");
  write_model(folder / "nan", {{"a", {4}, "F16", NAN}});
  check("nan", R"("a" holds an infinity or a NaN)");
  write_model(folder / "bools", {{"a", {4}, "BOOL"}});
  check("bools", R"("a" has the dtype BOOL)");
  write_file(folder / "pointer", "version https://git-lfs.github.com/spec/v1\n");
  check("pointer", "pointer: it is not a safetensors file");
  check_header(R"({"a": {"dtype": "F32", "shape": [4], "data_offsets": [0, 16]}})", 15, "but its header describes");
  check_header(R"({"a": {"dtype": "F32", "shape": [4], "data_offsets": [0, 12]}})", 12, "do not fit its shape");
  check_header(R"({"a": {"dtype": "F32", "shape": [4], "data_offsets": [4, 20]}})", 20, "overlap or leave a gap");
  check_header(R"({"a": {"dtype": "F32", "shape": [4611686018427387905, 4], "data_offsets": [0, 16]}})", 16,
               "an extent is not a whole number up to");
  write_file(folder / "index.json", R"({"weight_map": {"a": "../nan"}})");
  check("index.json", "is not a file of its own folder");
  write_file(folder / "index.json", R"({"weight_map": {"a": "nan", "z": "nan"}})");
  check("index.json", R"(lacks "z", which its index lists)");
}

TEST_CASE("ranks may load copies of a model, but not different models with the same names and shapes") {
  const TemporaryFolder folder;
  write_model(folder / "one", {{"a", {5000}}, {"b", {10}}});
  write_model(folder / "copy", {{"a", {5000}}, {"b", {10}}});
  write_model(folder / "tuned", {{"a", {5000}, "F32", 0.5}, {"b", {10}}});
  run({}, model_of({5000, 10}), {}, [&](Optimizer& optimizer, int rank) {
    CHECK_FAILS(MismatchError, "ranks load different checkpoints or models",
                load_pretrained(optimizer.real(), folder / (rank == 0 ? "one" : "tuned")));
    CHECK(all_equal(optimizer.read(kA, Field::Master), 1));
    load_pretrained(optimizer.real(), folder / (rank == 0 ? "one" : "copy"));
    CHECK((optimizer.read(kA, Field::Master) == counting(5000)));
  });
}

TEST_CASE("ranks' copies of a model that differ in any one element are refused") {
  const TemporaryFolder directory;
  write_model(directory / "original", {{"a", {16'384}}});
  for (const std::size_t index : {4321U, 12'345U}) {
    std::string bytes = read_file(directory / "original");
    bytes[bytes.size() - 4 * (16'384 - index)] ^= 1;
    write_file(directory / "copy", bytes);
    run({.ranks = 3}, model_of({16'384}), {}, [&](Optimizer& optimizer, int rank) {
      CHECK_FAILS(MismatchError, "on ranks 0 and 1 have different values",
                  load_pretrained(optimizer.real(), directory / (rank == 1 ? "copy" : "original")));
      CHECK(all_equal(optimizer.read(kA, Field::Master), 1));
    });
  }
}

TEST_CASE("stored copies of a tied tensor must have equal values, in a model and in a checkpoint") {
  const TemporaryFolder directory;
  write_model(directory / "equal", {{"a", {200}}, {"lm_head", {200}, "BF16"}});
  write_model(directory / "different", {{"a", {200}}, {"lm_head", {200}, "F32", 1}});
  Model untied = model_of({200}), tied = untied;
  untied.add({.name = "lm_head", .shape = {200}});
  tied.tie("lm_head", kA);
  run({}, untied, {}, [&](Optimizer& optimizer, int /*rank*/) {
    optimizer.write("lm_head", Field::Master, {2}, 199);
    save_checkpoint(optimizer.real(), directory / "run");
  });
  run({.ranks = 3}, tied, {}, [&](Optimizer& optimizer, int /*rank*/) {
    const char* expected = R"("lm_head" differs from "a", but the model ties them)";
    CHECK_FAILS(CheckpointError, expected, load_pretrained(optimizer.real(), directory / "different"));
    CHECK_FAILS(CheckpointError, expected, load_checkpoint(optimizer.real(), directory / "run"));
    CHECK(all_equal(optimizer.read(kA, Field::Master), 1));
    CHECK(load_pretrained(optimizer.real(), directory / "equal").differences.tied ==
          std::vector<std::string>{"lm_head"});
    load_pretrained(optimizer.real(), directory / "different",
                    {.rename = [](const std::string& name) { return name == "a" ? "" : name; }});
    CHECK(optimizer.read(kA, Field::Master) == counting(200, 1));
  });
}

TEST_CASE("a weight beyond the range of fp16 is refused, unless its tensor stays in fp32") {
  const TemporaryFolder directory;
  write_model(directory / "model", {{"a", {4}, "F32", 1e5}});
  run({}, model_of({4}), {}, [&](Optimizer& optimizer, int /*rank*/) {
    load_pretrained(optimizer.real(), directory / "model");
    save_checkpoint(optimizer.real(), directory / "run");
  });
  for (TensorSpec spec : {TensorSpec{}, TensorSpec{.frozen = true}, TensorSpec{.keep_fp32 = true}}) {
    spec.name = "a";
    spec.shape = {4};
    Model model;
    model.add(spec);
    run({.format = Format::Fp16}, model, {}, [&](Optimizer& optimizer, int /*rank*/) {
      if (spec.keep_fp32) {
        load_pretrained(optimizer.real(), directory / "model");
      } else {
        const char* expected = R"("a" has values too large for fp16)";
        CHECK_FAILS(CheckpointError, expected, load_pretrained(optimizer.real(), directory / "model"));
        CHECK_FAILS(CheckpointError, expected, load_checkpoint(optimizer.real(), directory / "run"));
      }
      CHECK(optimizer.working_weights(kA) == (spec.keep_fp32 ? counting(4, 1e5) : Values(4, 1)));
    });
  }
}

TEST_CASE("a PEFT directory loads") {
  const TemporaryFolder directory;
  write_model(directory / "adapter_model.safetensors", {{"a", {4}}});
  run({}, model_of({4}), {}, [&](Optimizer& optimizer, int /*rank*/) {
    load_pretrained(optimizer.real(), directory.path());
    CHECK(optimizer.working_weights(kA) == counting(4));
  });
}
