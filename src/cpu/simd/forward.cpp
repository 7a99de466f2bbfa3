// The forward pass. Each tile of keys is packed once for a task, and then met by all its panels.

#include "core/problem.hpp"
#include "cpu/kernel.hpp"
#include "cpu/schedule.hpp"
#include "cpu/simd/buffer.hpp"
#include "cpu/simd/elements.hpp"
#include "cpu/simd/key_tile.hpp"
#include "cpu/simd/operands.hpp"
#include "cpu/simd/query_panel.hpp"
#include "cpu/simd/single_query.hpp"
#include "cpu/simd/softmax.hpp"
#include "cpu/simd/vector.hpp"

namespace tileattn::cpu::TILEATTN_ISA {
namespace {

template <class Element, class Panel>
void run_tasks(const Problem& problem, Schedule& schedule) {
  const Scale scale = Scale::split(problem.scale);
  const Index max_panels = divide_up(schedule.task_rows(), Panel::kRows);
  const Index footprint = Panel::footprint(problem);
  Buffer<Floats> memory(max_panels * footprint);
  Buffer<Panel> panels(max_panels);
  KeyTile tile(problem);

  for (Task task{}; schedule.next(task);) {
    const Operands<Element> operands(problem, task);
    const Index count = divide_up(task.rows, Panel::kRows);
    const Index key_end = operands.key_end(task.rows - 1);

    for (Index i = 0; i < count; ++i) {
      panels[i].start(operands, i * Panel::kRows, scale, &memory[i * footprint]);
    }
    for (Index first_key = 0; first_key < key_end; first_key += kTileKeys) {
      tile.pack(operands, first_key, key_end);
      for (Index i = 0; i < count; ++i) panels[i].attend(tile);
    }
    for (Index i = 0; i < count; ++i) panels[i].finish(operands, scale);
  }
}

template <class Element>
void forward_as(const Problem& problem, Schedule& schedule) {
  const Index rows_per_kv_head = problem.seq_q * (problem.heads / problem.kv_heads);
  if (rows_per_kv_head <= kLanes / 2) {
    run_tasks<Element, SingleQuery>(problem, schedule);
  } else {
    run_tasks<Element, QueryPanel>(problem, schedule);
  }
}

void forward(const Problem& problem, Schedule& schedule) {
  switch (problem.dtype) {
    case DType::fp16:
      forward_as<Fp16>(problem, schedule);
      break;
    case DType::bf16:
      forward_as<Bf16>(problem, schedule);
      break;
    default:
      forward_as<Fp32>(problem, schedule);
      break;
  }
}

}  // namespace

extern constexpr Kernel kKernel{.panel_rows = QueryPanel::kRows, .forward = forward};

}  // namespace tileattn::cpu::TILEATTN_ISA
