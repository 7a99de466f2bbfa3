#include "cuda/common/function_source.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

#include "core/describe.hpp"
#include "core/views.hpp"
#include "util/text.hpp"

namespace tileattn::cuda {
namespace {

static_assert(2 * kMostWords <= device::FunctionArguments::kMostWords);

std::string_view type_name(DType dtype) {
  if (dtype == DType::boolean) return "bool";
  return dtype == DType::int32 ? "int" : dtype == DType::int64 ? "i64" : "float";
}

bool has_words(const Instruction& instruction) {
  return instruction.op != Op::load && instruction.slot != Instruction::kNone;
}

/// Where a function's launch arguments lie: its arrays, and then its literals in their order.
struct WordPlaces {
  WordPlaces(const Program& program, int first) {
    for (const Program::Array& array : program.arrays)
      of_arrays.push_back(std::exchange(first, first + array.words()));
    for (const Instruction& each : program.code) {
      if (has_words(each)) of_literals.push_back(std::exchange(first, first + each.words()));
    }
  }

  std::vector<int> of_arrays;
  std::vector<int> of_literals;
};

/// Writes instruction n as the variable vn. Every rounding is spelled out, so that all kernels get
/// the same bits.
class Printer {
 public:
  Printer(const Program& program, int first_word)
      : program_(program), places_(program, first_word) {
    for (const Instruction& each : program.code) {
      follows_score_.push_back(each.op == Op::score ||
                               std::ranges::any_of(each.inputs(), [&](int input) {
                                 return bool{follows_score_[input]};
                               }));
    }
  }

  /// What the `results` need, on values or on intervals.
  [[nodiscard]] std::string statements(std::vector<int> results, bool on_intervals = false) const {
    std::erase(results, Instruction::kNone);
    const std::vector<bool> is_needed = program_.needed_by(results);
    std::string text;
    for (int n = 0; n < std::ssize(is_needed); ++n) {
      if (!is_needed[n]) continue;
      text += concat("    const auto v", n, " = ", on_intervals ? interval(n) : value(n), ";\n");
    }
    return text;
  }

  [[nodiscard]] std::string array_of(const Instruction& load, std::string_view after) const {
    const DType dtype = program_.arrays[load.slot].dtype;
    return concat("CapturedArray<DType::", dtype == DType::boolean ? "boolean" : name_of(dtype),
                  ", ", type_name(load.dtype), ">{words + ", places_.of_arrays[load.slot], ", ",
                  after, "}");
  }

  static std::string operands_of(const Instruction& instruction) {
    std::string text;
    for (const int input : instruction.inputs()) text += concat(text.empty() ? "v" : ", v", input);
    return text;
  }

 private:
  [[nodiscard]] std::string value(int index) const {
    constexpr std::array kFast{Op::exp,  Op::exp2,    Op::log,   Op::log2,
                               Op::tanh, Op::sigmoid, Op::divide};
    const Instruction& own = program_.code[index];
    const std::string operands = operands_of(own);
    if (own.op == Op::load) return concat(array_of(own, "at.batch"), ".at(", operands, ")");
    if (own.op == Op::multiply && own.dtype == DType::fp32)
      return concat("ptx::multiply(", operands, ")");
    if (!follows_score_[index] || own.dtype != DType::fp32) return plain(own);
    if (std::ranges::count(kFast, own.op) > 0)
      return concat("fast::", name_of(own.op), "(", operands, ")");
    for (int side = 1; side >= 0 && (own.op == Op::add || own.op == Op::subtract); --side) {
      const Instruction& term = program_.code[own.operands[side]];
      if (term.op != Op::multiply) continue;
      const auto sign = [&](int of) { return own.op == Op::subtract && of == 1 ? "-" : ""; };
      return concat("ptx::fma(", sign(side), operands_of(term), ", ", sign(1 - side), "v",
                    own.operands[1 - side], ")");
    }
    return plain(own);
  }

  [[nodiscard]] std::string interval(int index) const {
    const Instruction& own = program_.code[index];
    if (own.op == Op::literal)
      return concat("ops::Interval<", type_name(own.dtype), ">::of(", plain(own), ")");
    if (own.op != Op::load) return plain(own);
    return concat(array_of(own, "at.batch.low"), ".bounds(most", own.inputs().empty() ? "" : ", ",
                  operands_of(own), ")");
  }

  /// The text that serves values and intervals alike.
  [[nodiscard]] std::string plain(const Instruction& own) const {
    if (own.op == Op::score) return "score";
    if (own.op < Op::literal) return concat("at.", name_of(own.op));
    if (has_words(own)) {
      return concat(
          own.op == Op::divisor ? "divisor_at" : concat("word_as<", type_name(own.dtype), ">"),
          "(words + ", places_.of_literals[own.slot], ")");
    }
    if (own.op == Op::literal)
      return concat("as_float(", std::bit_cast<unsigned>(own.constant), "U)");
    return concat("ops::", name_of(own.op),
                  own.op == Op::cast ? concat("<", type_name(own.dtype), ">") : "", "(",
                  operands_of(own), ")");
  }

  const Program& program_;
  WordPlaces places_;
  std::vector<bool> follows_score_;
};

/// Beyond this a mask is neither unrolled nor cut into terms, so that it compiles quickly.
constexpr int kLongestShortMask = 128;

/// The mask's outermost `and`s and `or`s, on the bits that f() makes of their terms. Within a block
/// most terms have one value, and need not be evaluated.
std::string joined_terms(const Program& mask, const Printer& printer) {
  std::vector<bool> is_joined(mask.result + 1);
  is_joined.back() = true;
  std::string text;
  for (int n = mask.result; n >= 0; --n) {
    if (!is_joined[n]) continue;
    const auto& [op, dtype, operands, slot, constant] = mask.code[n];
    std::string bits;
    if (mask.result < kLongestShortMask && (op == Op::bit_and || op == Op::bit_or)) {
      is_joined[operands[0]] = is_joined[operands[1]] = true;
      bits = concat("b", operands[0], op == Op::bit_and ? " & b" : " | b", operands[1]);
    } else {
      const std::string end = concat("    return v", n, ";\n    }");
      bits = concat("f([&](Indices at) {\n", printer.statements({n}), end,
                    ", [&](IndexRanges at, int most) {\n",
                    printer.statements({n}, /*on_intervals=*/true), end, ")");
    }
    text.insert(0, concat("    const auto b", n, " = ", bits, ";\n"));
  }
  return concat(text, "    return b", mask.result, ";\n");
}

std::string mask_source(const Program& mask) {
  const Printer printer(mask, 0);
  const std::string end = concat("    return v", mask.result, ";\n  }\n");
  return concat(
      "struct MaskMod {\n  static constexpr bool kIsShort = ", int{mask.result < kLongestShortMask},
      ";\n", "  static __forceinline__ bool keeps(const u32* words, Indices at) {\n",
      printer.statements({mask.result}), end,
      "  static __forceinline__ ops::Verdict bounds(const u32* words, IndexRanges at, "
      "int most) {\n",
      printer.statements({mask.result}, /*on_intervals=*/true), end,
      "  template <class F>\n  static __forceinline__ auto by_terms(const u32* words, F f) {\n",
      joined_terms(mask, printer), "  }\n};\n");
}

std::string score_source(const Program& score, int first_word) {
  const Printer printer(score, first_word);
  const bool has_slope = score.slope != Instruction::kNone;
  std::vector<int> of_partials;
  std::string calls;
  for (int n = 0; const auto [index, derivative] : score.partials) {
    const Instruction& load = score.code[index];
    of_partials.insert(of_partials.end(), {index, derivative});
    calls += concat("    f(", n++, ", ", load.slot, ", ", printer.array_of(load, "0"), ".place_of(",
                    Printer::operands_of(load), "), v", derivative, ");\n");
  }
  return concat(
      "struct ScoreMod {\n  static constexpr bool kHasSlope = ", int{has_slope}, ";\n",
      "  static constexpr int kPartials = ", score.partials.size(), ";\n",
      "  static __forceinline__ SlopedScore of(const u32* words, float score, Indices at) {\n",
      printer.statements({score.result, score.slope}), "    return {v", score.result, ", ",
      has_slope ? concat("v", score.slope) : "1", "};\n  }\n",
      "  template <class F>\n  static __forceinline__ void for_each_partial(const u32* words, "
      "float score, Indices at, F f) {\n",
      printer.statements(of_partials), calls, "  }\n};\n");
}

void write_words(device::u32* words, int first, const Function::Body& function) {
  const WordPlaces places(*function.program, first);
  for (int slot = 0; const ConstView& array : function.arrays) {
    device::u32* word = words + places.of_arrays[slot++];
    std::memcpy(word, static_cast<const void*>(&array.data), sizeof(array.data));
    for (int axis = 0; axis < array.shape.rank(); ++axis) {
      word[2 + 2 * axis] = static_cast<device::u32>(array.shape[axis]);
      word[3 + 2 * axis] = static_cast<device::u32>(stride_of(array, axis) * size_of(array.dtype));
    }
  }
  for (const Instruction& literal : function.program->code) {
    if (!has_words(literal)) continue;
    device::u32* const word = words + places.of_literals[literal.slot];
    const Bits bits = function.literals[literal.slot];
    if (literal.op == Op::divisor) {
      const device::Divisor divisor(static_cast<int>(bits));
      std::memcpy(word, &divisor, sizeof(divisor));
    } else {
      std::memcpy(word, &bits, literal.dtype == DType::int64 ? 8 : 4);
    }
  }
}

}  // namespace

std::string source_of(Programs programs) {
  const auto [score, mask] = programs;
  return concat("#include \"device/attention/functions.cuh\"\nnamespace tileattn::device {\n",
                mask != nullptr ? mask_source(*mask) : "",
                score != nullptr ? score_source(*score, Programs{.mask = mask}.words()) : "",
                "}\n");
}

void set_words(device::FunctionArguments& arguments, const Function::Body* score,
               const Function::Body* mask) {
  if (mask != nullptr) write_words(arguments.words, 0, *mask);
  if (score != nullptr)
    write_words(arguments.words, mask != nullptr ? mask->program->words : 0, *score);
}

}  // namespace tileattn::cuda
