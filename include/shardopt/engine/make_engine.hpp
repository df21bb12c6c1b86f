#pragma once

#include <memory>
#include <utility>

#include <shardopt/engine/backend.hpp>
#include <shardopt/engine/configuration.hpp>
#include <shardopt/engine/engine.hpp>

// A program that defines SHARDOPT_COMPILED_ENGINE compiles the engine once, from compiled_engine.cpp.
#ifndef SHARDOPT_COMPILED_ENGINE
#include <shardopt/engine/coordinator.hpp>
#endif

namespace shardopt::detail {

std::shared_ptr<Engine> make_compiled_engine(const std::shared_ptr<Backend>& backend, const Model& model,
                                             Configuration configuration);

#ifdef SHARDOPT_COMPILED_ENGINE
constexpr auto* kMakeEngine = make_compiled_engine;
#else
constexpr auto* kMakeEngine = Coordinator::create;
#endif

}  // namespace shardopt::detail
