#include "base/expect_error.h"
#include "cli/trtexec/options.h"

namespace quench::trtexec {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::Pair;

Options parse(std::vector<std::string> flags) {
  flags.emplace_back("--onnx=model.onnx");
  return parse_options(flags);
}

TEST(Trtexec, ShapesMayBeQuotedOrScalar) {
  EXPECT_THAT(parse({"--shapes=a:1x3X4,'b:0':8,c:scalar,d:1:2"}).shapes,
              ElementsAre(Pair("a", ElementsAre(1, 3, 4)), Pair("b:0", ElementsAre(8)),
                          Pair("c", IsEmpty()), Pair("d:1", ElementsAre(2))));
}

TEST(Trtexec, EverySpellingOfShapesMeansTheSame) {
  for (const std::string shapes : {"x:1x3,'a,2,b':4x5", " x : 1 X 3 , \"a,2,b\" : 4 x 5,\r",
                                   "x:1,3,'a,2,b':4,5", "x:[1, 3],'a,2,b':(4,5)"}) {
    EXPECT_THAT(parse({"--shapes=" + shapes}).shapes,
                ElementsAre(Pair("a,2,b", ElementsAre(4, 5)), Pair("x", ElementsAre(1, 3))))
        << shapes;
  }
}

TEST(Trtexec, AnExactNameWinsOverAWildcard) {
  const Shapes shapes = parse({"--shapes=past.*.key:1,past.0.key:2"}).shapes;
  EXPECT_THAT(*find_for(shapes, "past.0.key"), ElementsAre(2));
  EXPECT_THAT(*find_for(shapes, "past.11.key"), ElementsAre(1));
  EXPECT_EQ(find_for(shapes, "past.key"), nullptr);
}

TEST(Trtexec, ShapesBelongToTheProfileNamedBeforeThem) {
  const Options options = parse({"--optShapes=x:1", "--profile=1", "--maxShapes=x:2"});
  ASSERT_EQ(options.profiles.size(), 2);
  EXPECT_THAT(options.profiles[0].opt.at("x"), ElementsAre(1));
  EXPECT_THAT(options.profiles[1].max.at("x"), ElementsAre(2));
}

TEST(Trtexec, MemoryIsInMebibytesUnlessAUnitFollows) {
  for (const std::string flag :
       {"--workspace=1536", "--memPoolSize=workspace:1.5G", "--memPoolSize=workspace:1536MiB",
        "--memPoolSize=dlaSRAM:1,workspace:1572864K"}) {
    EXPECT_EQ(parse({flag}).build.workspace_limit, size_t{1536} << 20U) << flag;
  }
}

TEST(Trtexec, MistakesNameTheFlag) {
  EXPECT_ERROR(parse({"--fp61"}), "--fp61: Unknown option");
  EXPECT_ERROR(parse({"--saveEngine", "plan"}), "--saveEngine=FILE");
  EXPECT_ERROR(parse({"--shapes=1x3"}), "has no name");
  EXPECT_ERROR(parse({"--shapes=x:1xn"}), "\"n\" is not a number");
  EXPECT_ERROR(parse({"--inputIOFormats=fp16:hwc8"}), "Use chw");
  EXPECT_ERROR(parse({"--plugins"}), "write it as --plugins=FILE");
  EXPECT_ERROR(parse_options({"--fp16"}), "--onnx=FILE");
}

}  // namespace
}  // namespace quench::trtexec
