#include "tileattn/config.hpp"

#include <gtest/gtest.h>

#include <random>

#include "core/config/fields.hpp"
#include "cuda/common/kernel_spec.hpp"
#include "device/shared/ampere_rules.hpp"
#include "expect_error.hpp"
#include "tileattn/config_space.hpp"

namespace tileattn::test {
namespace {

constexpr const char* kShortForm =
    "(FP16, 128, 64, 64, 4): async+eager+swizzled+load_0_2_2_tiles+buffer+opt_softmax";

TEST(Config, PrintsItsShortForm) {
  EXPECT_EQ(Config(AmpereConfig{.mma_double_buffer_loads = true}).str(), kShortForm);
}

TEST(Config, ParsesWhatItPrints) {
  std::mt19937 random(1);
  const auto pick = [&](std::initializer_list<int> values) {
    return values.begin()[random() % values.size()];
  };
  const auto flag = [&] { return random() % 2 == 0; };
  int valid = 0;
  for (int trial = 0; trial < 5000; ++trial) {
    const AmpereConfig fields{flag() ? DType::fp16 : DType::bf16,
                              pick({32, 64, 96, 128, 192, 256}),
                              pick({64, 128}),
                              pick({32, 64, 128}),
                              pick({4, 8}),
                              flag(),
                              flag(),
                              flag(),
                              pick({0, 2, 4}),
                              pick({0, 2, 4, 8}),
                              pick({0, 2, 4, 16}),
                              flag(),
                              flag()};
    if (device::ampere::broken_rule(fields) != nullptr) continue;
    ++valid;
    EXPECT_EQ(Config::parse(Config(fields).str()), Config(fields));
  }
  EXPECT_GT(valid, 500);
}

TEST(Config, ParsingForgivesCaseSpacesAndOrder) {
  EXPECT_EQ(Config::parse(" (fp16,128,64,64,4) : OPT_SOFTMAX + buffer + Load_0_2_2_Tiles + "
                          "swizzled+eager+async\r\n")
                .str(),
            kShortForm);
}

TEST(Config, AShortFormHasOnlyTheFlagsThatItNames) {
  EXPECT_EQ(Config::parse("(FP16, 128, 64, 64, 4)").str(),
            "(FP16, 128, 64, 64, 4): load_0_0_0_tiles");
  EXPECT_EQ(Config::parse("hopper (FP16, 128, 128, 128)"),
            Config(HopperConfig{.pingpong = false, .persistent = false}));
}

TEST(Config, ParsingNamesWhatIsWrong) {
  const auto parsing = [](const std::string& text) { return [text] { Config::parse(text); }; };
  EXPECT_THAT(parsing(""), Refuses("expected FP16 or BF16, but found the end"));
  EXPECT_THAT(parsing("(FP8, 128, 64, 64, 4)"), Refuses("found 'fp8'"));
  EXPECT_THAT(parsing("(FP16, 128, -64, 64, 4)"), Refuses("B_r must be 64 or 128"));
  EXPECT_THAT(parsing("(FP16, 128, 64, 6.4, 4)"), Refuses("a number for B_c"));
  EXPECT_THAT(parsing("(FP16, 99999999999, 64, 64, 4)"), Refuses("a number for d_head"));
  EXPECT_THAT(parsing("(FP16, 128, 64, 64): async"), Refuses("a number for n_warps"));
  EXPECT_THAT(parsing("(FP16, 128, 64, 64, 4): turbo"), Refuses("found 'turbo'"));
  EXPECT_THAT(parsing("(FP16, 128, 64, 64, 4): load_0_2"), Refuses("V_mma_load_K_tiles"));
  EXPECT_THAT(parsing("(FP16, 128, 64, 64, 4): load_0_2_2"), Refuses("expected 'tiles'"));
  EXPECT_THAT(parsing("(FP16, 128, 64, 64, 4): !async"), Refuses("found '!async'"));
  EXPECT_THAT(parsing("(half, 128, 64, 64, 4)"), Refuses("FP16 or BF16, but found 'half'"));
  EXPECT_THAT(parsing("hopper (FP16, 128, 128, 128): async"), Refuses("cluster_N"));
  EXPECT_THAT(parsing("hopper (FP16, 128, 128, 128): 2_stages+3_stages"), Refuses("given twice"));
  EXPECT_THAT(parsing(std::string(1 << 20, '(')), Refuses("the limit is"));
}

TEST(Config, ParsingForgivesWhatPastingAdds) {
  const std::string text = kShortForm;
  for (const std::string& pasted :
       {"'" + text + "'", '"' + text + "\",", "`" + text + "`", "\u201c" + text + "\u201d",
        "\ufeff" + text + "\r\n", "\u200b" + text + ";",
        std::string("\uff08fp16,\u00a0128\uff0c64,\u202f64,\t4\uff09\uff1aasync, eager, swizzled, "
                    "load_0_2_2_tiles, buffer, opt_softmax")}) {
    EXPECT_EQ(Config::parse(pasted).str(), text) << pasted;
  }
}

TEST(Config, IsReadFromItsKernelsName) {
  static constexpr cuda::KernelTemplate kForward{"ampere_forward", "", ""};
  for (const Config& config : configs(Space::full)) {
    for (const device::Variant variant : {device::Variant{}, {.causal = true, .narrow = true}}) {
      const auto name =
          cuda::KernelSpec{.kind = &kForward, .config = config, .variant = variant}.name();
      EXPECT_EQ(Config::parse(name), config);
      EXPECT_EQ(Config::parse("void " + name + "(tileattn::device::ForwardArguments)"), config);
      EXPECT_EQ(Config::parse("  " + name + " (8192, 1, 1)x(128, 1, 1), Context 1"), config);
    }
  }
}

TEST(Config, ADemangledNameLeavesOutTrailingZeros) {
  EXPECT_EQ(Config::parse("void run<tileattn::AmpereConfig{(tileattn::DType)1, 128, 64, 32, 4, "
                          "true, false, true, 0, 2}, Variant{true}>(Arguments)")
                .str(),
            "(BF16, 128, 64, 32, 4): async+swizzled+load_0_2_0_tiles");
  EXPECT_EQ(Config::parse("run<tileattn::AmpereConfig{(tileattn::DType)0, (int)64, (int)128, "
                          "(int)64, (int)8, (bool)1}>")
                .str(),
            "(FP16, 64, 128, 64, 8): async+load_0_0_0_tiles");
}

TEST(Config, ACppLiteralMeansWhatItMeansInCpp) {
  EXPECT_EQ(Config::parse("AmpereConfig{DType::bf16, 64, 128}"),
            Config(AmpereConfig{DType::bf16, 64, 128}));
  EXPECT_EQ(Config::parse("auto c = AmpereConfig {\n  .B_c = 32,\n  .swizzled = false,\n};"),
            Config(AmpereConfig{.B_c = 32, .swizzled = false}));
  for (const Config& config : configs(Space::ladder, DType::bf16)) {
    EXPECT_EQ(Config::parse(cpp_literal(config)), config);
  }
}

TEST(Config, ParsingNeverGuessesAtADamagedName) {
  const auto parsing = [](const std::string& text) { return [text] { Config::parse(text); }; };
  const std::string name = "tileattn_ampere_forward_FP16_128_64_64_4_async_load_0_2_2_tiles";
  EXPECT_THAT(parsing(name + "..."), Refuses("cut short"));
  EXPECT_THAT(parsing(name + "_buffer\u2026"), Refuses("cut short"));
  EXPECT_THAT(parsing("tileattn_ampere_forward_FP16_128_64_64_4_async"), Refuses("cut short"));
  EXPECT_THAT(parsing(name + "\n" + name + "_buffer"), Refuses("more than one config"));
  EXPECT_THAT(parsing("AmpereConfig{(DType)1, 128, 64, 64, 4, true"), Refuses("closing '}'"));
  EXPECT_THAT(parsing("AmpereConfig{(DType)2, 128}"), Refuses("expected FP16 or BF16"));
  EXPECT_THAT(parsing("AmpereConfig{.warps = 4}"), Refuses("no field 'warps'"));
  EXPECT_THAT(parsing("AmpereConfig{.B_r = 64 128}"), Refuses("a comma after B_r"));
  EXPECT_THAT(parsing("Config(B_r=64, B_r=128)"), Refuses("B_r is given twice"));
  EXPECT_THAT(parsing("Config(swizzled=2)"), Refuses("true or false for swizzled"));
  EXPECT_THAT(parsing("Config(optimized_softmax=True, 4)"), Refuses("more values than"));
  EXPECT_THAT(parsing(std::string("(\0F\0", 4)), Refuses("UTF-16"));
}

TEST(Config, AnInvalidOneNamesTheBrokenRule) {
  const auto making = [](AmpereConfig fields) { return [fields] { return Config(fields); }; };
  EXPECT_THAT(making({.dtype = DType::fp32}), Refuses("dtype must be"));
  EXPECT_THAT(making({.d_head = 160}), Refuses("d_head must be"));
  EXPECT_THAT(making({.d_head = 0}), Refuses("d_head must be"));
  EXPECT_THAT(making({.B_c = 48}), Refuses("B_c must be"));
  EXPECT_THAT(making({.n_warps = 8}), Refuses("at least 16 rows"));
  EXPECT_THAT(making({.async_copy = false}), Refuses("eager_load_blocks needs async_copy"));
  EXPECT_THAT(making({.Q_mma_load_K_tiles = 4}), Refuses("must be 0 or equal"));
  EXPECT_THAT(making({.K_mma_load_K_tiles = 3}), Refuses("a power of two"));
  EXPECT_THAT(making({.d_head = 96, .K_mma_load_K_tiles = 8}), Refuses("must divide d_head / 8"));
  EXPECT_THAT(making({.V_mma_load_K_tiles = 16}), Refuses("must divide B_c / 8"));
  EXPECT_THAT(making({.V_mma_load_K_tiles = 8, .mma_double_buffer_loads = true}),
              Refuses("at most half of B_c / 8"));
}

TEST(Config, MustFitTheGpusSharedMemory) {
  constexpr AmpereConfig kWide{.d_head = 256, .B_r = 128, .n_warps = 8};
  EXPECT_EQ(device::ampere::broken_rule(kWide, 128 * 1024), nullptr);
  EXPECT_THAT(device::ampere::broken_rule(kWide, 99 * 1024), ::testing::HasSubstr("shared memory"));
}

TEST(KernelChoice, IsAFamilyOrAConfig) {
  EXPECT_EQ(parse_kernel_choice(" Ampere "), KernelChoice(Family::ampere));
  EXPECT_EQ(parse_kernel_choice(kShortForm), KernelChoice(Config::parse(kShortForm)));
  EXPECT_THAT([] { parse_kernel_choice("volta"); }, Refuses("the family 'ampere'"));
}

}  // namespace
}  // namespace tileattn::test
