#include "base/expect_error.h"
#include "base/files.h"
#include "base/scratch_folder.h"
#include "cli/flags.h"
#include "cli/npy.h"

namespace quench::cli {
namespace {

using testing::ElementsAre;

TEST(ShapeFlag, EverySpellingMeansTheSame) {
  for (const std::string flag :
       {"x:0=1..8..32,3,224", "x:0=1..8..32x3X224", " 'x:0' = (1 .. 8 .. 32, 3, 224,)",
        "\"x:0\"=[1..8..32,3,224]", "x:0='1..8..32 x 3 x 224'\r"}) {
    const ShapeRange range = parse_profiles({flag}).at(0).at("x:0");
    EXPECT_THAT(range.min, ElementsAre(1, 3, 224));
    EXPECT_THAT(range.opt, ElementsAre(8, 3, 224));
    EXPECT_THAT(range.max, ElementsAre(32, 3, 224));
  }
}

TEST(ShapeFlag, ARepeatedNameStartsAnotherProfile) {
  const std::vector<Profile> profiles = parse_profiles({"a=1", "b=", "a=2"});
  ASSERT_EQ(profiles.size(), 2);
  EXPECT_TRUE(profiles[0].at("b").opt.empty());
  EXPECT_THAT(profiles[1].at("a").opt, ElementsAre(2));
}

TEST(ShapeFlag, MistakesAreNamed) {
  EXPECT_ERROR(parse_profiles({"1,3"}), "names no input");
  EXPECT_ERROR(parse_profiles({"x=1..8,3"}), "min..opt..max");
  for (const std::string size : {"-1", "n", "", "2 3", "99999999999999999999"}) {
    EXPECT_ERROR(parse_profiles({"x=1," + size + ",3"}), "\"" + size + "\" is not a size");
  }
}

TEST(Npy, AHeaderIsNeverGuessedAt) {
  const auto parse = [](std::string_view type, std::string_view order, std::string_view shape) {
    const std::string header =
        fmt::format("{{'descr': '{}', 'fortran_order': {}, 'shape': {}}}", type, order, shape);
    return parse_npy(Bytes::copy_of(fmt::format("\x93NUMPY\x01{0}{1:c}{0}{2}abcd", '\0',
                                                static_cast<char>(header.size()), header)));
  };
  EXPECT_THAT(parse("|u1", "True", "(2, 2)").dims, ElementsAre(2, 2));
  EXPECT_ERROR(parse("?u1", "True", "(2, 2)"), "not booleans, integers or floats");
  EXPECT_ERROR(parse("|u1", "Tsue", "(2, 2)"), "neither True nor False");
  EXPECT_ERROR(parse("|u1", "True", "2)"), "not a list of sizes");
}

TEST(Npy, EveryTruncationIsRefused) {
  const ScratchFolder folder;
  write_npy(folder / "x.npy", Tensor::of_integers({2, 3}, {1, 2, 3, 4, 5, 6}));
  const Bytes file = read_file(folder / "x.npy");
  EXPECT_THAT(parse_npy(file).dims, ElementsAre(2, 3));
  for (size_t size = 0; size < file.size(); ++size) {
    EXPECT_THROW(parse_npy(file.slice(0, size)), Error);
  }
}

TEST(Npy, ADamagedHeaderNeverGivesMoreElementsThanThereAre) {
  const ScratchFolder folder;
  write_npy(folder / "x.npy", Tensor::of_integers({2, 3}, {1, 2, 3, 4, 5, 6}));
  int refusals = 0;
  for (size_t at = 0; at < 128; ++at) {
    for (const char letter : {'9', '-', '\'', ':', '\0'}) {
      const Bytes file = read_file(folder / "x.npy");
      file.mutable_data()[at] = static_cast<std::byte>(letter);
      try {
        EXPECT_LE(parse_npy(file).size(), 6);
      } catch (const Error&) {
        ++refusals;
      }
    }
  }
  EXPECT_GT(refusals, 100);
}

}  // namespace
}  // namespace quench::cli
