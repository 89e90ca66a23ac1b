// The parts that the families share. Each loads its tensors in its constructor, from a prefix that ends in a dot.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string>

#include "models/config_keys.h"
#include "models/layers/rope.h"
#include "runtime/loader.h"
#include "runtime/pass.h"

namespace stretto {

// Matmuls and norms into new scratch rows.
Rows project(Pass& pass, const Rows& x, const Matrix& weights);             // F32.
Rows project_to_operand(Pass& pass, const Rows& x, const Matrix& weights);  // For the next matmul.
Rows normed_operand(Pass& pass, const Rows& x, const Rows& weight, float epsilon);
Rows normed_pair(Pass& pass, const Rows& a, const Rows& a_weight, const Rows& b, const Rows& b_weight,
                 float epsilon);  // Side by side, as an operand.
Rows embed(Pass& pass, RowRange range, const Matrix& table, float scale = 1);
Rows gather_inputs(Pass& pass, RowRange range, int width);  // Row::input, F32.
Rows to_operand(Pass& pass, const Rows& x);

// The final norm and the head, on the rows of `x` that want a score.
void norm_and_score(Pass& pass, const Rows& x, const Rows& norm, float epsilon, Scoring head);

// The same for a model whose Row::hidden is the result of that norm; it also applies Segment::blend.
void finish_pass(Pass& pass, const Rows& x, const Rows& norm, float epsilon, Scoring head);

// Writes `x` to Row::hidden where that is set.
void write_hidden(Pass& pass, const Rows& x);

// The first of `candidates` that the tensors start with, or else the last.
std::string find_prefix(const Weights& weights, std::initializer_list<const char*> candidates);

struct Linear {
  std::unique_ptr<Matrix> weights;
  DeviceFloats bias;  // Optional.

  Rows forward(Pass& pass, const Rows& x) const;  // Into new F32 rows.
  void forward(Pass& pass, const Rows& x, const Rows& out, bool accumulate) const;
  void add_to(Pass& pass, const Rows& x, const Rows& out) const { forward(pass, x, out, /*accumulate=*/true); }
};

// What the layers of one kind have in common, and its part of a pass.
class AttentionKind {
 public:
  AttentionKind(const AttentionShape& shape, const KvRule& rule, Rope rope, float scale, float epsilon)
      : shape_(shape), rule_(rule), rope_(std::move(rope)), scale_(scale), epsilon_(epsilon) {}

  const AttentionShape& shape() const { return shape_; }
  const KvRule& rule() const { return rule_; }

  // Makes room for one more layer in this kind's pages, and returns its offset there.
  size_t add_layer(const Backend& backend, CacheLayout& layout) const;

  // An op with everything set that does not depend on the layer.
  Attention prepare(Pass& pass, RowRange range) const;

 private:
  AttentionShape shape_;
  KvRule rule_;
  Rope rope_;
  float scale_;
  float epsilon_;
};

// AttentionKind::prepare over all rows, for those of two kinds that a model has.
std::array<Attention, 2> prepare_attention(Pass& pass, const std::array<std::optional<AttentionKind>, 2>& kinds);

// What a checkpoint calls the modules of its attention.
struct AttentionNames {
  const char* fused_qkv = nullptr;  // One matrix of all q rows, then k, then v, in place of q_proj, k_proj and v_proj.
  const char* o_proj = "o_proj";
  const char* q_norm = "q_norm";
  const char* k_norm = "k_norm";
};

struct SelfAttentionOptions {
  int input_size = 0;
  int output_size = 0;
  bool qk_norm = false;
  float norm_offset = 0;     // Qwen3.5 stores norm weights less 1.
  bool bias = false;         // On whichever projections have one.
  bool output_gate = false;  // Qwen3.5: q_proj also gives a sigmoid gate for each head's result.
  bool own_kv = true;        // Gemma 4: or else it reads the keys and values of another layer.
  bool k_is_v = false;       // Gemma 4: there is no v_proj.
  bool normalize_v = false;  // Gemma 4.
  AttentionNames names;
};

class SelfAttention {
 public:
  SelfAttention(Loader& loader, const std::string& prefix, const AttentionShape& shape, size_t layer_offset,
                const SelfAttentionOptions& options);

  // The three steps apart, for a model that runs them on different rows. `shared` is from AttentionKind::prepare.
  Rows project_qkv(Pass& pass, const Rows& x) const { return qkv_.forward(pass, x); }
  void store_kv(Pass& pass, const Attention& shared, const Rows& qkv) const;
  Rows attend(Pass& pass, const Attention& shared, const Rows& qkv) const;
  const Linear& o_proj() const { return o_proj_; }

  // All but o_proj.
  Rows forward(Pass& pass, const Attention& shared, const Rows& x) const {
    return attend(pass, shared, project_qkv(pass, x));
  }

 private:
  Attention with_keys(const Attention& shared, const Rows& qkv) const;

  SelfAttentionOptions options_;
  int q_size_;
  int kv_size_;
  size_t layer_offset_;
  Linear qkv_;  // [q | k | v | output gate], as far as it has them.
  Linear o_proj_;
  DeviceFloats q_norm_;
  DeviceFloats k_norm_;
};

// down(activation(gate . x) * (up . x)).
class Mlp {
 public:
  Mlp(Loader& loader, const std::string& prefix, int hidden_size, int intermediate_size, Activation activation,
      bool bias = false);

  void forward(Pass& pass, const Rows& x, const Rows& out, bool accumulate) const;

 private:
  Activation activation_;
  Linear gate_up_;  // Gated. With biases, which must come before the activation, it is plain: [gate | up].
  Linear down_;
};

// From `<parent>experts.`, as stacks or as a module for each expert, or from the stacks of an MLX conversion.
std::unique_ptr<ExpertBank> load_experts(Loader& loader, const std::string& parent, int count, int hidden_size,
                                         int intermediate_size, Activation activation);

// An MLP without biases that every row takes beside its experts. It may add to the same rows as they do.
struct SharedMlp {
  const Mlp* mlp = nullptr;  // Optional.
  Rows x;
  Rows out;
  bool accumulate = false;
};

// Routes the rows and runs their experts. It provides the memory for the choices, and passes them on.
void mix_experts(Pass& pass, Route route, Experts experts, const SharedMlp& shared);

}  // namespace stretto
