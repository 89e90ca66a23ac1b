// Each table is declared once, by its columns, and comes out as both JSON and text.

#include <algorithm>
#include <numeric>

#include "base/format.h"
#include "base/json.h"
#include "bench/results.h"

namespace stretto::bench {
namespace {

struct Cell {
  const char* key;
  const char* heading;
  Json value;  // Null where nothing was measured.
  int decimals = 2;

  std::string text() const {
    if (value.is_null()) return "-";
    if (value.is_string()) return value.get<std::string>();
    return value.is_number_float() ? strformat("{:.{}f}", value.get<double>(), decimals) : value.dump();
  }
};

using Cells = std::vector<Cell>;

Json number_or_null(double value) { return value > 0 ? Json(value) : Json(); }

class Report {
 public:
  Report(Json head, std::string text) : json_(std::move(head)), text_(std::move(text)) {}

  template <class Item, class ToCells>
  void add(const char* key, const char* title, const std::vector<Item>& items, const ToCells& to_cells) {
    std::vector<Cells> rows;
    rows.reserve(items.size());
    for (const Item& item : items) rows.push_back(to_cells(item));
    if (!rows.empty()) add_table(key, title, rows);
  }

  BenchReport finish() const { return {text_, dump_json(json_)}; }

 private:
  void add_table(const char* key, const char* title, const std::vector<Cells>& rows) {
    std::vector<std::string> lines(rows.size() + 1);
    for (size_t column = 0; column < rows.front().size(); ++column) {
      std::vector<std::string> texts = {rows.front()[column].heading};
      for (const Cells& row : rows) texts.push_back(row[column].text());
      const size_t width = std::ranges::max(texts, {}, &std::string::size).size();
      for (size_t line = 0; line < lines.size(); ++line) lines[line] += strformat("  {:>{}}", texts[line], width);
    }
    text_ += strformat("\n{}\n{}\n", title, join(lines, "\n"));
    for (const Cells& row : rows) {
      Json object;
      for (const Cell& cell : row) object[cell.key] = cell.value;
      json_[key].push_back(std::move(object));
    }
  }

  Json json_;
  std::string text_;
};

Cells pass_cells(const PassTime& pass, double read_bandwidth) {
  const double floor = static_cast<double>(pass.traffic.weight_bytes + pass.key_bytes) / read_bandwidth;
  Cells cells = {{"context", "context", pass.context},
                 {"rows", "rows", pass.rows},
                 {"ms", "ms", pass.seconds * 1e3},
                 {"floor_ms", "floor", floor * 1e3},
                 {"bandwidth_share", "share of bandwidth", floor / pass.seconds}};
  if (!pass.denoiser.empty()) cells.insert(cells.begin(), {"denoiser", "denoiser", pass.denoiser});
  if (const std::vector<int>& experts = pass.traffic.experts_touched; !experts.empty()) {
    const double sum = std::accumulate(experts.begin(), experts.end(), 0.0);
    cells.push_back({"experts_mean", "experts a layer", sum / static_cast<double>(experts.size()), 1});
    cells.push_back({"experts_least", "least", std::ranges::min(experts)});
  }
  return cells;
}

Cells prefill_cells(const PrefillTime& prefill) {
  return {{"tokens", "tokens", prefill.tokens},
          {"ms", "ms", prefill.seconds * 1e3},
          {"tokens_per_second", "tokens/s", prefill.tokens / prefill.seconds, 0}};
}

Cells round_cells(const RoundTimes& times) {
  return {{"requests", "requests", times.requests},
          {"context", "context", times.context},
          {"block", "block", times.block},
          {"plain_ms", "plain ms", times.plain * 1e3},
          {"round_ms", "round ms", times.round * 1e3},
          {"round_in_plain_steps", "in plain steps", times.round / times.plain},
          {"chain_ms", "chain ms", number_or_null(times.chain * 1e3)},
          {"tree_ms", "64-node tree ms", number_or_null(times.tree * 1e3)},
          {"tree_in_chains", "in chains", times.chain > 0 ? Json(times.tree / times.chain) : Json()}};
}

Cells policy_cells(const PolicyRates& rates) {
  return {{"requests", "requests", rates.requests},
          {"context", "context", rates.context},
          {"acceptance", "acceptance", rates.acceptance},
          {"plain", "plain", rates.plain, 1},
          {"best_block", "best block", rates.best_block > 0 ? Json(rates.best_block) : Json()},
          {"fixed", "fixed", number_or_null(rates.fixed), 1},
          {"auto", "auto", rates.automatic, 1},
          {"auto_drafts", "its drafts a round", rates.automatic_drafts, 1},
          {"auto_over_best", "auto / best", rates.automatic / std::max(rates.plain, rates.fixed), 3}};
}

Cells method_cells(const MethodRate& rate) {
  return {{"method", "method", rate.method},
          {"tokens", "tokens", rate.tokens},
          {"tokens_per_pass", "tokens a pass", rate.tokens_per_pass},
          {"tokens_per_second", "tokens/s", rate.tokens_per_second, 1}};
}

Cells memory_cells(const MemoryUse& memory) {
  const auto gigabytes = [](size_t bytes) { return static_cast<double>(bytes) / 1e9; };
  return {{"weights_gb", "weights", gigabytes(memory.weights), 3},
          {"cache_gb", "KV in use", gigabytes(memory.cache), 3},
          {"peak_gb", "peak", gigabytes(memory.total), 3},
          {"peak_over_needed", "peak / both", gigabytes(memory.total) / gigabytes(memory.weights + memory.cache)}};
}

}  // namespace

BenchReport make_report(const BenchOptions& options, const Results& results) {
  const bool random = !options.shape.empty();
  Report report({{"model", results.model},
                 {"random_weights", random},
                 {"quantize", options.engine.quantize},
                 {"layers", results.layers},
                 {"parameters", results.parameters},
                 {"device", results.device},
                 {"read_gb_per_second", results.read_bandwidth / 1e9}},
                strformat("{}: {} layers, {} of {}weights\n{}: reads {:.1f} GB/s\n", results.model, results.layers,
                          format_bytes(results.memory.weights), random ? "random " : "", results.device,
                          results.read_bandwidth / 1e9));
  const auto cells = [&](const PassTime& pass) { return pass_cells(pass, results.read_bandwidth); };
  report.add("passes", "Passes, every row scored (the floor is the time to read their weights and keys)",
             results.passes, cells);
  report.add("prefill", "Prefill", results.prefills, prefill_cells);
  report.add("steps", "Denoising steps (the floor is the time to read their weights and keys)", results.steps, cells);
  report.add("rounds", "Speculative rounds", results.rounds, round_cells);
  report.add("speculation", "Tokens/s with scripted acceptance (the cost model starts warm)", results.policies,
             policy_cells);
  report.add("methods", "Methods", results.methods, method_cells);
  report.add("memory", "Memory, GB", std::vector<MemoryUse>(results.memory.total > 0 ? 1 : 0, results.memory),
             memory_cells);
  return report.finish();
}

}  // namespace stretto::bench
