#include "tileattn/tune.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "binding.hpp"
#include "cuda/common/tuning_file.hpp"

namespace tileattn::python {
namespace {

nb::list run_tuner(const Shape& shape, const nb::list& candidates, int device, bool save,
                   const nb::callable& progress) {
  TuneOptions options{.device = device, .save = save};
  for (const nb::handle config : candidates) options.candidates.push_back(nb::cast<Config>(config));
  options.progress = [&](std::string_view stage, int done, int total) {
    const nb::gil_scoped_acquire locked;
    progress(stage, done, total);
  };

  std::vector<Trial> trials;
  {
    const nb::gil_scoped_release unlocked;
    trials = tune(shape, options);
  }
  nb::list results;
  for (const auto& [config, seconds, dropped_because, outcome] : trials) {
    results.append(nb::make_tuple(Config(config), seconds, dropped_because, outcome));
  }
  return results;
}

std::optional<nb::bytes> table_path() {
  const auto path = cuda::tuning_table_path();
  return path ? std::optional(nb::bytes(path->c_str())) : std::nullopt;
}

nb::tuple table_contents(const nb::bytes& path) {
  const cuda::TuningTable table = cuda::read_tuning_table(path.c_str());
  nb::list complaints;
  for (const std::string& complaint : table.complaints()) complaints.append(to_text(complaint));
  return nb::make_tuple(table.entries().size(), complaints);
}

}  // namespace

void bind_tune(nb::module_& module) {
  nb::enum_<Trial::Outcome>(module, "Outcome")
      .value("timed", Trial::Outcome::timed)
      .value("cannot_run", Trial::Outcome::cannot_run)
      .value("spills", Trial::Outcome::spills)
      .value("wrong", Trial::Outcome::wrong);
  module.def("tune", run_tuner);
  module.def("tuning_table_path", table_path);
  module.def("tuning_table_contents", table_contents);
}

}  // namespace tileattn::python
