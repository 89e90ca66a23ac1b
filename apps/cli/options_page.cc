// `options`: the source of the reference page.
#include <algorithm>

#include "base/format.h"
#include "cli/commands.h"
#include "cli/output.h"

namespace stretto::cli {
namespace {

std::string_view type_name(OptionType type) {
  switch (type) {
    case OptionType::kBoolean: return "boolean";
    case OptionType::kInteger: return "integer";
    case OptionType::kNumber: return "number";
    case OptionType::kString: return "string";
    case OptionType::kStrings: return "string or list";
    default: return "JSON";
  }
}

std::string table_cell(std::string_view text) {
  std::string cell;
  for (const char letter : text) {
    if (letter == '|' || letter == '<') cell += '\\';
    cell += letter;
  }
  return cell;
}

std::string group_table(const std::string& group) {
  std::string table =
      strformat("## {}\n\n| Option | Type | Values | Default | Meaning |\n|---|---|---|---|---|\n", group);
  for (const OptionInfo& option : request_options()) {
    if (option.group != group) continue;
    table += strformat("| `{}` | {} | {} | {} | {} |\n", option.name, type_name(option.type), table_cell(option.range),
                       table_cell(option.fallback), table_cell(option.help));
  }
  return table;
}

}  // namespace

int run(const OptionsCommand& /*command*/) {
  std::vector<std::string> groups;
  std::vector<std::string> tables;
  for (const OptionInfo& option : request_options()) {
    if (std::ranges::count(groups, option.group) > 0) continue;
    groups.push_back(option.group);
    tables.push_back(group_table(option.group));
  }
  Output::results().write(join(tables, "\n"));
  return kExitSuccess;
}

}  // namespace stretto::cli
