#include "cuda/tune/chaining.h"

#include <gmock/gmock.h>

namespace quench::cuda {
namespace {

using ::testing::ElementsAre;

std::vector<Choice> timed(const std::vector<std::optional<double>>& times) {
  std::vector<Choice> choices;
  for (const std::optional<double>& time : times) {
    const auto tactic =
        std::make_shared<Tactic>(Tactic{std::to_string(choices.size()), {KernelCall()}});
    choices.push_back({tactic, tactic, time});
  }
  return choices;
}

std::vector<std::string> names_after(std::vector<Choice> choices,
                                     const std::vector<ChainPlace>& places) {
  take_faster_chains(choices, places, false);
  std::vector<std::string> names;
  for (const Choice& choice : choices) {
    names.push_back(choice.best->calls.empty() ? "-" : choice.best->name);
  }
  return names;
}

TEST(Chaining, TakesTheChainsThatSaveTheMostTogether) {
  EXPECT_THAT(names_after(timed({10, 10, 10, 10, 16, 14, 16}), {{0}, {1}, {2}}),
              ElementsAre("4", "-", "6", "-"));
  EXPECT_THAT(names_after(timed({10, 10, 10, 10, 18, 12, 18}), {{0}, {1}, {2}}),
              ElementsAre("0", "5", "-", "3"));
}

TEST(Chaining, AProductWithAPrologueKeepsItsStep) {
  EXPECT_THAT(names_after(timed({4, 10, 11}), {{.is_prologue = true}}), ElementsAre("-", "2"));
}

TEST(Chaining, TellsApartTwoChainsOfOneStep) {
  const std::vector<ChainPlace> places = {{.is_prologue = true}, {1}};
  std::vector<Choice> choices = timed({10, 10, 10, 12, 18});
  take_faster_chains(choices, places, false);
  EXPECT_EQ(choices[1].chain, 0);
  choices = timed({10, 10, 10, 18, 12});
  take_faster_chains(choices, places, false);
  EXPECT_EQ(choices[1].chain, 1);
}

TEST(Chaining, LeavesAChainThatIsSlowerOrUntimed) {
  EXPECT_THAT(names_after(timed({10, 10, 21}), {{0}}), ElementsAre("0", "1"));
  EXPECT_THAT(names_after(timed({10, 10, std::nullopt}), {{0}}), ElementsAre("0", "1"));
}

}  // namespace
}  // namespace quench::cuda
