// The user's tuning table on disk.
#pragma once

#include <filesystem>
#include <optional>
#include <string_view>

#include "cuda/common/tuning_table.hpp"

namespace tileattn::cuda {

/// TILEATTN_TUNING_TABLE, else $XDG_CONFIG_HOME/tileattn/tuning.txt, else the same under ~/.config;
/// nothing if there is no home either.
std::optional<std::filesystem::path> tuning_table_path();

/// A file that does not exist is an empty table. Throws if one exists and cannot be read.
TuningTable read_tuning_table(const std::filesystem::path& file);

/// Throws unless save_winner could add to the file as it is now.
void require_savable(const std::filesystem::path& file);

/// Merges one entry into the file, atomically and under a lock that other processes respect.
/// Throws, having changed nothing, if the file is damaged.
void save_winner(const std::filesystem::path& file, const runtime::Gpu& gpu,
                 const ProblemClass& problem, const Config& config, std::string_view comment);

}  // namespace tileattn::cuda
