// Finds which of a list of ordered row moves can be made side by side.
#pragma once

#include <algorithm>
#include <span>
#include <unordered_map>
#include <vector>

#include "kernels/attention/table.h"

namespace kvtide {

struct MoveRange {
  size_t first, end;
};

// Rounds to run in order. No two ranges of a round touch the same page; in a compaction, a range is about one head.
inline std::vector<std::vector<MoveRange>> plan_moves(std::span<const int64_t> sources,
                                                      std::span<const int64_t> targets) {
  struct Group {
    MoveRange moves;
    size_t round;
  };
  std::vector<Group> groups;
  std::unordered_map<int64_t, size_t> last_group;  // that touched each page
  for (size_t first = 0, end = 0; first < sources.size(); first = end) {
    const int64_t pages[] = {sources[first] / kPageRows, targets[first] / kPageRows};
    while (end < sources.size() && sources[end] / kPageRows == pages[0] && targets[end] / kPageRows == pages[1]) ++end;
    size_t round = 0;
    bool continues = false;
    for (const int64_t page : pages) {
      const auto found = last_group.find(page);
      if (found == last_group.end()) continue;
      if (found->second + 1 == groups.size()) {
        continues = true;
      } else {
        round = std::max(round, groups[found->second].round + 1);
      }
    }
    if (!continues) groups.push_back({{first, end}, round});
    groups.back() = {{groups.back().moves.first, end}, std::max(groups.back().round, round)};
    for (const int64_t page : pages) last_group[page] = groups.size() - 1;
  }
  std::vector<std::vector<MoveRange>> rounds;
  for (const Group& group : groups) {
    rounds.resize(std::max(rounds.size(), group.round + 1));
    rounds[group.round].push_back(group.moves);
  }
  return rounds;
}

}  // namespace kvtide
