// What the user's environment says of kernels: TILEATTN_CONFIG and the tuning table.
#include <atomic>
#include <cstdlib>

#include "core/config/fields.hpp"
#include "cuda/common/tuning_file.hpp"
#include "cuda/plan.hpp"
#include "util/text.hpp"

namespace tileattn::cuda {
namespace {

KernelChoice read_forced_choice() {
  const char* text = std::getenv("TILEATTN_CONFIG");
  if (text == nullptr || *text == '\0') return {};
  try {
    return parse_kernel_choice(text);
  } catch (const Error& error) {
    refuse("TILEATTN_CONFIG: ", error.what());
  }
}

/// Tables are never freed, because another thread may be reading one.
struct UserTable {
  TuningTable table;
  const UserTable* previous = nullptr;
};
std::atomic<const UserTable*> user_table = nullptr;

}  // namespace

void reread_tuning_table() {
  auto* const fresh = new UserTable;
  std::string warning;
  if (const auto file = tuning_table_path()) {
    try {
      fresh->table = read_tuning_table(*file);
      if (const auto& complaints = fresh->table.complaints(); !complaints.empty()) {
        warning = concat("ignoring part of the tuning table ", file->string(), ", ", complaints[0]);
        if (complaints.size() > 1) {
          warning += concat(" (and ", complaints.size() - 1, " more lines)");
        }
      }
    } catch (const Error& error) {
      warning = error.what();
    }
  }
  fresh->previous = user_table.exchange(fresh);
  if (!warning.empty()) warn(warning);
}

const TuningTable& user_tuning_table() {
  if (user_table.load() == nullptr) reread_tuning_table();
  return user_table.load()->table;
}

Preferences user_preferences(const KernelChoice& choice) {
  // A config has use for the table too, if it must give way to a family that reads the cache.
  const TuningTable* const table = &user_tuning_table();
  if (std::holds_alternative<Config>(choice)) return {.choice = choice, .table = table};
  static const KernelChoice forced = read_forced_choice();  // runs again if it threw
  if (std::holds_alternative<Config>(forced)) return {forced, "TILEATTN_CONFIG", table};
  return {.choice = std::holds_alternative<Family>(choice) ? choice : forced, .table = table};
}

}  // namespace tileattn::cuda
