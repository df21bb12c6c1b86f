#pragma once

// Saving, loading and consolidating. It needs the headers of nlohmann/json and xxHash.
#include <shardopt/checkpoint/consolidate.hpp>
#include <shardopt/checkpoint/load.hpp>
#include <shardopt/checkpoint/save.hpp>
#include <shardopt/shardopt.hpp>
