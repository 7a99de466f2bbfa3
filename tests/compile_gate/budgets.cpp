#include "budgets.hpp"

#include <algorithm>
#include <iomanip>
#include <sstream>

#include "device/shared/types.hpp"
#include "util/text.hpp"

namespace tileattn::compile_gate {
namespace {

constexpr std::string_view kCompilerMark = "compiler ";

/// Keeps the table still when an edit moves one register.
int with_slack(int bytes) { return device::round_up(bytes, 16); }

std::string row(const auto& architecture, const auto& stores, const auto& loads, const auto& stack,
                const auto& config) {
  return concat(std::left, std::setw(7), architecture, std::right, std::setw(7), stores,
                std::setw(7), loads, std::setw(7), stack, "  ", config);
}

}  // namespace

Budgets Budgets::read(std::istream& text) {
  Budgets table("");
  for (std::string line; std::getline(text, line);) {
    if (line.empty() || line.starts_with('#')) continue;
    if (line.starts_with(kCompilerMark)) {
      table.compiler_ = line.substr(kCompilerMark.size());
      continue;
    }
    std::istringstream words(line);
    Key key;
    Budget budget;
    words >> key.second >> budget.spill_stores >> budget.spill_loads >> budget.stack >> std::ws;
    if (!std::getline(words, key.first)) refuse("this is not a budget: ", line);
    table.budgets_[key] = budget;
  }
  if (table.compiler_.empty()) refuse("the budgets do not name their compiler");
  return table;
}

void Budgets::write(std::ostream& text) const {
  text << "# The bytes of spill stores, spill loads and stack that a thread may use. A config with "
          "no\n"
          "# line may use none. `make record-budgets` writes this file.\n"
       << kCompilerMark << compiler_ << "\n\n"
       << row("# arch", "stores", "loads", "stack", "config") << '\n';
  for (const auto& [key, budget] : budgets_) text << line_of(key) << '\n';
}

void Budgets::admit(const Measurement& measurement) {
  if (covers(measurement)) return;
  const auto& [kernel, used] = measurement;
  Budget& budget = budgets_[{kernel.config, kernel.architecture()}];
  budget.spill_stores = std::max(budget.spill_stores, with_slack(used.spill_store_bytes));
  budget.spill_loads = std::max(budget.spill_loads, with_slack(used.spill_load_bytes));
  budget.stack = std::max(budget.stack, with_slack(used.stack_bytes));
}

bool Budgets::covers(const Measurement& measurement, int allowance) const {
  const auto& [kernel, used] = measurement;
  const Budget budget = budget_of({kernel.config, kernel.architecture()});
  return used.spill_store_bytes <= budget.spill_stores + allowance &&
         used.spill_load_bytes <= budget.spill_loads + allowance &&
         used.stack_bytes <= budget.stack + allowance;
}

std::string Budgets::line_of(const GatedKernel& kernel) const {
  return line_of(Key{kernel.config, kernel.architecture()});
}

Budget Budgets::budget_of(const Key& key) const {
  const auto found = budgets_.find(key);
  return found == budgets_.end() ? Budget{} : found->second;
}

std::string Budgets::line_of(const Key& key) const {
  const Budget budget = budget_of(key);
  return row(key.second, budget.spill_stores, budget.spill_loads, budget.stack, key.first);
}

}  // namespace tileattn::compile_gate
