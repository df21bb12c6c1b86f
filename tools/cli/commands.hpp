#pragma once

#include <cstddef>
#include <string>

#include "models.hpp"

namespace cli {

/// The flags of all commands.
struct Request {
  bool json = false;
  std::string checkpoint;
  std::string out_folder;
  std::string dtype = "fp32";
  std::size_t max_shard_bytes = 5'000'000'000;
  std::string config;
  bool duplicate_tied = false;
  double parameters = 0;
  std::string model;
  int ranks = 8;
  std::size_t layers = 64;
};

void consolidate(const Request& request);
void inspect(const Request& request);
void verify(const Request& request);
void plan(const Request& request);

}  // namespace cli
