// The index and the store behind lookup drafting.

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "decode/speculative/lookup/reply_store.h"

namespace stretto {
namespace {

using Tokens = std::vector<Token>;

Tokens run_of(Token first, int count) {
  Tokens tokens(count);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

Tokens drafts_after(const ReplyStore& store, const Tokens& context, uint64_t salt = 0) {
  std::vector<int> places;
  Tokens drafts;
  store.find(context, salt, places);
  store.continue_from(places, 4, drafts);
  return drafts;
}

TEST(NgramIndex, ListsFewCandidatesHoweverRepetitiveTheText) {
  Tokens text = run_of(100, 20);
  for (int i = 0; i < 5000; ++i) text.insert(text.end(), {1000 + i, 112, 113, 114, 115});
  NgramIndex index(static_cast<int>(text.size()));
  for (int position = 1; position < std::ssize(text); ++position) index.add(position, std::span(text).first(position));

  std::vector<int> places;
  index.candidates(run_of(100, 16), places);
  EXPECT_LE(places.size(), 32);
  EXPECT_GT(std::ranges::count(places, 16), 0);  // The long match is not hidden by thousands of later short ones.
}

TEST(ReplyStore, TheLongestMatchWinsAndThenTheMajority) {
  ReplyStore store;
  for (const Tokens& reply : {Tokens{1, 2, 3, 4, 5}, {1, 2, 3, 4, 6, 7}, {1, 2, 8, 9}, {9, 1, 2, 10}})
    store.add(reply, 0);
  EXPECT_EQ(drafts_after(store, {0, 1, 2}), (Tokens{3, 4, 6, 7}));  // The later reply wins the tie between 5 and 6.
  EXPECT_EQ(drafts_after(store, {9, 1, 2}), (Tokens{10}));
  EXPECT_EQ(drafts_after(store, {0, 2}), Tokens{});
  EXPECT_EQ(drafts_after(store, {6, 7}), Tokens{});
}

// The ring is so small that different salts share its buckets.
TEST(ReplyStore, ForgetsTheOldestAndKeepsSaltsApart) {
  ReplyStore store(128);
  for (int reply = 0; reply < 50; ++reply) {
    const Token first = 100 * reply;
    store.add(run_of(first, 10 + reply), reply);
    EXPECT_EQ(drafts_after(store, run_of(first + reply, 5), reply), run_of(first + reply + 5, 4));
    for (int other = 50; other < 80; ++other) EXPECT_EQ(drafts_after(store, run_of(first, 5), other), Tokens{});
    if (reply < 6) continue;
    EXPECT_EQ(drafts_after(store, run_of(first - 600, 5), reply - 6), Tokens{});
  }
  store.add(run_of(0, 1000), 0);
  EXPECT_EQ(drafts_after(store, run_of(80, 14)), run_of(94, 2));
}

}  // namespace
}  // namespace stretto
