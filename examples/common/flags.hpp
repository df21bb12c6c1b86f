#pragma once

#include <string>
#include <variant>
#include <vector>

#include <shardopt/policy/strategy.hpp>

namespace launcher {

/// The flags that choose an optimizer and the ranks to run it on.
struct JobFlags {
  int stage = 2;
  std::string precision = "fp32";
  int ranks = 2;
  std::string transport = "threads";
  std::string offload = "none";
  std::string offload_directory = ".";
  std::string rule = "adam";
  std::vector<std::string> arguments{};  ///< the whole command line but the program's name

  [[nodiscard]] shardopt::Strategy strategy() const;
};

/// One of a program's own flags. An int is a count from 1 up.
struct Flag {
  std::string name;
  std::variant<int*, double*, std::string*, bool*> value;
  std::string help;
};

/// Exits after --help or a bad flag. It is not in a header because the flag library takes long to compile.
void parse_flags(int argc, char** argv, const std::string& summary, JobFlags& job, const std::vector<Flag>& own);

}  // namespace launcher
