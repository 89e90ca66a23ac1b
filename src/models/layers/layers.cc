#include "models/layers/layers.h"

#include <algorithm>

#include "base/error.h"

namespace stretto {
namespace {

// The biases of stacked projections, with zeros for one that has none. Absent if the files hold none of them.
DeviceFloats load_bias(Loader& loader, const std::vector<std::pair<std::string, int>>& modules) {
  const auto lacks_bias = [&](const auto& module) {
    return loader.weights.has_prefix(module.first + ".") && !loader.weights.has(module.first + ".bias");
  };
  if (std::ranges::all_of(modules, lacks_bias)) return {};
  std::vector<float> stacked;
  for (const auto& [module, size] : modules) {
    const std::string tensor = module + ".bias";
    const auto bias = loader.weights.has(tensor) ? loader.weights.floats(tensor, {size}) : std::vector<float>(size);
    stacked.insert(stacked.end(), bias.begin(), bias.end());
  }
  return loader.floats(stacked);
}

ExpertSource read_mlp(Weights& weights, const std::string& prefix, int hidden_size, int intermediate_size,
                      Activation activation) {
  return {{.parts = {weights.matrix(prefix + "up_proj", intermediate_size, hidden_size)},
           .gate_parts = {weights.matrix(prefix + "gate_proj", intermediate_size, hidden_size)},
           .activation = activation},
          {.parts = {weights.matrix(prefix + "down_proj", hidden_size, intermediate_size)}}};
}

}  // namespace

Rows project(Pass& pass, const Rows& x, const Matrix& weights) {
  const Rows out = pass.scratch.f32(x.count, weights.outputs());
  pass.backend.matmul({.x = x, .weights = &weights, .out = out});
  return out;
}

Rows project_to_operand(Pass& pass, const Rows& x, const Matrix& weights) {
  const Rows out = pass.scratch.operand(x.count, weights.outputs());
  pass.backend.matmul({.x = x, .weights = &weights, .out = out});
  return out;
}

Rows normed_operand(Pass& pass, const Rows& x, const Rows& weight, float epsilon) {
  const Rows out = pass.scratch.operand(x.count, x.width);
  pass.backend.norm({.x = x, .weight = weight, .epsilon = epsilon, .out = out});
  return out;
}

Rows normed_pair(Pass& pass, const Rows& a, const Rows& a_weight, const Rows& b, const Rows& b_weight, float epsilon) {
  const Rows out = pass.scratch.operand(a.count, a.width + b.width);
  pass.backend.norm({.x = a, .weight = a_weight, .epsilon = epsilon, .out = out.columns(0, a.width)});
  pass.backend.norm({.x = b, .weight = b_weight, .epsilon = epsilon, .out = out.columns(a.width, b.width)});
  return out;
}

Rows embed(Pass& pass, RowRange range, const Matrix& table, float scale) {
  const Rows out = pass.scratch.f32(range.count, table.inputs());
  pass.backend.embed(table, pass.tokens(range), scale, out);
  return out;
}

Rows gather_inputs(Pass& pass, RowRange range, int width) {
  const Rows out = pass.scratch.f32(range.count, width);
  pass.backend.gather(pass.inputs(range), out);
  return out;
}

Rows to_operand(Pass& pass, const Rows& x) {
  if (x.element == pass.backend.properties().operand) return x;
  const Rows out = pass.scratch.operand(x.count, x.width);
  pass.backend.combine({.a = x, .out = out});
  return out;
}

void norm_and_score(Pass& pass, const Rows& x, const Rows& norm, float epsilon, Scoring head) {
  if (!pass.wants_scores()) return;
  head.hidden = normed_operand(pass, pass.scored_rows(x), norm, epsilon);
  pass.score(head);
}

void write_hidden(Pass& pass, const Rows& x) {
  if (const auto wanted = pass.outputs(&Row::hidden); wanted.size > 0) pass.backend.scatter(x, wanted, 0);
}

void finish_pass(Pass& pass, const Rows& x, const Rows& norm, float epsilon, Scoring head) {
  if (std::ranges::none_of(pass.rows(), [](const Row& row) { return row.hidden != nullptr; }) &&
      std::ranges::none_of(pass.segments(), [](const Segment& segment) { return segment.blend > 0; })) {
    norm_and_score(pass, x, norm, epsilon, head);
    return;
  }
  const Rows hidden = pass.scratch.f32(x.count, x.width);
  pass.backend.norm({.x = x, .weight = norm, .epsilon = epsilon, .out = hidden});
  write_hidden(pass, hidden);
  for (const Segment& segment : pass.segments()) {
    if (segment.blend == 0) continue;
    const RowRange range{segment.first_row, segment.rows};
    const Rows own = range.of(hidden);
    const Rows other = gather_inputs(pass, range, x.width);
    pass.backend.combine({.a = own, .a_scale = 1 - segment.blend, .b = other, .b_scale = segment.blend, .out = own});
  }
  if (!pass.wants_scores()) return;
  head.hidden = to_operand(pass, pass.scored_rows(hidden));
  pass.score(head);
}

std::string find_prefix(const Weights& weights, std::initializer_list<const char*> candidates) {
  return *std::find_if(candidates.begin(), candidates.end() - 1,
                       [&](const char* prefix) { return weights.has_prefix(prefix); });
}

Rows Linear::forward(Pass& pass, const Rows& x) const {
  const Rows out = pass.scratch.f32(x.count, weights->outputs());
  forward(pass, x, out, /*accumulate=*/false);
  return out;
}

void Linear::forward(Pass& pass, const Rows& x, const Rows& out, bool accumulate) const {
  pass.backend.matmul({.x = x, .weights = weights.get(), .out = out, .accumulate = accumulate});
  if (bias.rows) pass.backend.combine({.a = out, .b = bias.rows.repeated(out.count), .out = out});
}

size_t AttentionKind::add_layer(const Backend& backend, CacheLayout& layout) const {
  layout.groups.resize(std::max<size_t>(layout.groups.size(), rule_.group + 1));
  PageGroup& group = layout.groups[rule_.group];
  const size_t offset = group.page_bytes;
  group = {shape_, group.layers + 1, offset + backend.page_layer_bytes(shape_), rule_.window};
  return offset;
}

Attention AttentionKind::prepare(Pass& pass, RowRange range) const {
  if (range.count == 0) return {};
  return {.plan = pass.plan_attention(range, shape_, rule_),
          .epsilon = epsilon_,
          .rotation = rope_.rotation(pass, range),
          .scale = scale_,
          .row_scales = rope_.query_scales(pass, range)};
}

std::array<Attention, 2> prepare_attention(Pass& pass, const std::array<std::optional<AttentionKind>, 2>& kinds) {
  const auto prepare = [&](const std::optional<AttentionKind>& kind) {
    return kind ? kind->prepare(pass, pass.all()) : Attention{};
  };
  return {prepare(kinds[0]), prepare(kinds[1])};
}

SelfAttention::SelfAttention(Loader& loader, const std::string& prefix, const AttentionShape& shape,
                             size_t layer_offset, const SelfAttentionOptions& options)
    : options_(options),
      q_size_(shape.heads * shape.head_size),
      kv_size_(shape.kv_heads * shape.head_size),
      layer_offset_(layer_offset) {
  std::vector<std::pair<std::string, int>> modules = {{prefix + "q_proj", options.output_gate ? 2 * q_size_ : q_size_}};
  if (options.own_kv) modules.emplace_back(prefix + "k_proj", kv_size_);
  if (options.own_kv && !options.k_is_v) modules.emplace_back(prefix + "v_proj", kv_size_);
  const AttentionNames& names = options.names;
  if (names.fused_qkv != nullptr) modules = {{prefix + names.fused_qkv, q_size_ + 2 * kv_size_}};

  MatrixSource qkv;
  for (const auto& [module, size] : modules)
    qkv.parts.push_back(loader.weights.matrix(module, size, options.input_size));
  if (options.output_gate) {
    // The checkpoint has [query | gate] head after head.
    STRETTO_CHECK(!options.bias);
    const WeightView both = qkv.parts.front();
    qkv.parts.erase(qkv.parts.begin());
    for (int head = 0; head < shape.heads; ++head) {
      qkv.parts.insert(qkv.parts.begin() + head, both.row_range(2 * head * shape.head_size, shape.head_size));
      qkv.parts.push_back(both.row_range((2 * head + 1) * shape.head_size, shape.head_size));
    }
  }
  qkv_.weights = loader.matrix(qkv);
  o_proj_.weights = loader.matrix(prefix + names.o_proj, options.output_size, q_size_);
  if (options.bias) {
    qkv_.bias = load_bias(loader, modules);
    o_proj_.bias = load_bias(loader, {{prefix + names.o_proj, options.output_size}});
  }
  if (options.qk_norm) {
    q_norm_ = loader.norm(prefix + names.q_norm, shape.head_size, options.norm_offset);
    if (options.own_kv) k_norm_ = loader.norm(prefix + names.k_norm, shape.head_size, options.norm_offset);
  }
}

Attention SelfAttention::with_keys(const Attention& shared, const Rows& qkv) const {
  Attention op = shared;
  op.layer_offset = layer_offset_;
  if (options_.own_kv) {
    op.k = qkv.columns(q_size_, kv_size_);
    op.v = options_.k_is_v ? op.k : qkv.columns(q_size_ + kv_size_, kv_size_);
    op.k_norm = k_norm_;
    op.normalize_v = options_.normalize_v;
  }
  return op;
}

void SelfAttention::store_kv(Pass& pass, const Attention& shared, const Rows& qkv) const {
  if (qkv.count > 0) pass.backend.attention(with_keys(shared, qkv));
}

Rows SelfAttention::attend(Pass& pass, const Attention& shared, const Rows& qkv) const {
  Attention op = with_keys(shared, qkv);
  op.q = qkv.columns(0, q_size_);
  op.q_norm = q_norm_;
  op.out = pass.scratch.operand(qkv.count, q_size_);
  pass.backend.attention(op);
  if (options_.output_gate) {
    const Rows gate = qkv.columns(qkv.width - q_size_, q_size_);
    pass.backend.gate({.x = op.out, .gate = gate, .activation = Activation::kSigmoid, .out = op.out});
  }
  return op.out;
}

Mlp::Mlp(Loader& loader, const std::string& prefix, int hidden_size, int intermediate_size, Activation activation,
         bool bias)
    : activation_(activation) {
  ExpertSource source = read_mlp(loader.weights, prefix, hidden_size, intermediate_size, activation);
  if (bias) {
    gate_up_.bias =
        load_bias(loader, {{prefix + "gate_proj", intermediate_size}, {prefix + "up_proj", intermediate_size}});
    down_.bias = load_bias(loader, {{prefix + "down_proj", hidden_size}});
  }
  if (gate_up_.bias.rows.width > 0) {
    source.gate_up = {.parts = {source.gate_up.gate_parts.front(), source.gate_up.parts.front()}};
  }
  gate_up_.weights = loader.matrix(source.gate_up);
  down_.weights = loader.matrix(source.down);
}

void Mlp::forward(Pass& pass, const Rows& x, const Rows& out, bool accumulate) const {
  const Scratch::Scope scope(pass.scratch);
  const int width = down_.weights->inputs();
  const Rows inner = pass.scratch.operand(x.count, width);
  if (gate_up_.bias.rows) {
    const Rows both = gate_up_.forward(pass, x);
    pass.backend.gate(
        {.x = both.columns(width, width), .gate = both.columns(0, width), .activation = activation_, .out = inner});
  } else {
    gate_up_.forward(pass, x, inner, /*accumulate=*/false);
  }
  down_.forward(pass, inner, out, accumulate);
}

std::unique_ptr<ExpertBank> load_experts(Loader& loader, const std::string& parent, int count, int hidden_size,
                                         int intermediate_size, Activation activation) {
  std::string prefix = parent + "experts.";
  for (const char* converted : {"switch_mlp.", "experts.switch_glu."}) {
    if (loader.weights.has_prefix(parent + converted)) prefix = parent + converted;
  }
  std::vector<ExpertSource> experts;
  if (loader.weights.has_prefix(prefix + "0.")) {
    for (int expert = 0; expert < count; ++expert) {
      const std::string module = strformat("{}{}.", prefix, expert);
      experts.push_back(read_mlp(loader.weights, module, hidden_size, intermediate_size, activation));
    }
    return loader.experts(experts);
  }
  // Where gate and up share a stack, each expert's gate rows come first.
  const bool fused = !loader.weights.has_prefix(prefix + "gate_proj");
  const int step = (fused ? 2 : 1) * intermediate_size;
  const WeightView gate =
      loader.weights.stack(prefix + (fused ? "gate_up_proj" : "gate_proj"), count, step, hidden_size);
  const WeightView up = fused ? gate : loader.weights.stack(prefix + "up_proj", count, step, hidden_size);
  const WeightView down = loader.weights.stack(prefix + "down_proj", count, hidden_size, intermediate_size);
  for (int expert = 0; expert < count; ++expert) {
    experts.push_back({{.parts = {up.row_range((expert + 1) * step - intermediate_size, intermediate_size)},
                        .gate_parts = {gate.row_range(expert * step, intermediate_size)},
                        .activation = activation},
                       {.parts = {down.row_range(expert * hidden_size, hidden_size)}}});
  }
  return loader.experts(experts);
}

void mix_experts(Pass& pass, Route route, Experts experts, const SharedMlp& shared) {
  experts.choices = route.choices = pass.scratch.array<ExpertChoice>(route.logits.count * route.top_k);
  experts.top_k = route.top_k;
  pass.backend.route(route);
  // Here a GPU runs it among the experts, where its arithmetic overlaps their reads.
  if (shared.mlp != nullptr) shared.mlp->forward(pass, shared.x, shared.out, shared.accumulate);
  pass.backend.experts(experts);
}

}  // namespace stretto
