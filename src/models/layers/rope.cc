#include "models/layers/rope.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "checkpoint/names.h"

namespace stretto {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;
constexpr int kAxes = 3;  // Of a multimodal position: time, row and column.

double positive(const Config& config, std::string_view key, double fallback) {
  const double value = config.get<double>(key, fallback);
  if (!(value > 0) || !std::isfinite(value))
    fail("{}: {} is {}, expected a positive number", config.name(), key, value);
  return value;
}

// Llama 3 slows the long wavelengths by `factor`, keeps the short ones, and blends between.
void scale_llama3(const Config& parameters, double factor, std::vector<double>& frequencies) {
  const int original_length = parameters.size("original_max_position_embeddings", 8192);
  const double low = positive(parameters, "low_freq_factor", 1);
  const double high = positive(parameters, "high_freq_factor", 4);
  for (double& frequency : frequencies) {
    const double kept = std::clamp((original_length * frequency / kTurn - low) / std::max(high - low, 1e-9), 0.0, 1.0);
    frequency *= kept + (1 - kept) / factor;
  }
}

int yarn_original_length(const Config& config, const Config& parameters) {
  return parameters.size("original_max_position_embeddings", config.size("max_position_embeddings", 4096));
}

// YaRN (arXiv 2309.00071) does the same by pair index. Returns the magnitude of its rotation.
double scale_yarn(const Config& parameters, int original_length, double factor, double theta,
                  std::vector<double>& frequencies) {
  const double dimensions = 2.0 * frequencies.size();
  const auto pair_with_turns = [&](double turns) {
    return dimensions * std::log(original_length / (turns * kTurn)) / (2 * std::log(theta));
  };
  double first = pair_with_turns(positive(parameters, "beta_fast", 32));
  double last = pair_with_turns(positive(parameters, "beta_slow", 1));
  if (parameters.get<bool>("truncate", true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, dimensions - 1);
  if (first == last) last += 0.001;
  for (size_t j = 0; j < frequencies.size(); ++j) {
    const double slowed = std::clamp((j - first) / (last - first), 0.0, 1.0);
    frequencies[j] *= 1 - slowed + slowed / factor;
  }

  const auto gain = [factor](double scale) { return factor > 1 ? 1 + 0.1 * scale * std::log(factor) : 1; };
  return parameters.get<double>("attention_factor", gain(parameters.get<double>("mscale", 1)) /
                                                        gain(parameters.get<double>("mscale_all_dim", 0)));
}

// GGUF files give Llama 3's scaling as a divisor for each frequency.
void divide_by_listed_factors(const Config& parameters, std::vector<double>& frequencies) {
  if (!parameters.has("frequency_factors")) return;
  const Json& factors = parameters.json().at("frequency_factors");
  const auto is_positive = [](const Json& factor) { return factor.is_number() && factor > 0; };
  if (!factors.is_array() || factors.size() != frequencies.size() || !std::ranges::all_of(factors, is_positive)) {
    fail("{}: frequency_factors must be {} positive numbers", parameters.name(), frequencies.size());
  }
  for (size_t j = 0; j < frequencies.size(); ++j) frequencies[j] /= factors[j].get<double>();
}

// A token of text is at the same position on all axes. An image's cells share one time and count rows and columns from
// there, and the text after it goes on from the largest of those, so an image uses up only its longer side.
std::array<int, kAxes> multimodal_position(std::span<const ImageGrid> images, int position) {
  int saved = 0;
  for (const ImageGrid& image : images) {
    if (position < image.begin) break;
    if (const int cell = position - image.begin; position < image.end) {
      const int start = image.begin - saved;
      return {start, start + cell / image.columns, start + cell % image.columns};
    }
    const int cells = image.end - image.begin;
    saved += cells - std::max(image.columns, cells / image.columns);
  }
  return {position - saved, position - saved, position - saved};
}

std::string rope_type(const Config& parameters) {
  return parameters.get<std::string>("type", parameters.get<std::string>("rope_type", "default"));
}

}  // namespace

Config rope_parameters(const Config& config) {
  if (!config.has("rope_parameters")) return config.child("rope_scaling");
  Config parameters = config.child("rope_parameters");
  if (rope_type(parameters) != "default" || rope_type(config.child("rope_scaling")) == "default") return parameters;
  // Model cards say to add `rope_scaling` for long contexts, and people add it to files that have the newer key.
  Json merged = parameters.json();
  merged.erase("type");
  merged.update(config.child("rope_scaling").json());
  return Config::parse(dump_json(merged), config.name() + ": rope_scaling");
}

int read_context_length(const Config& config, int fallback) {
  constexpr double kLongest = 1 << 24;  // Beyond it, F32 cannot tell positions apart.
  const int length = config.size("max_position_embeddings", fallback);
  const Config parameters = rope_parameters(config);
  if (rope_type(parameters) != "yarn") return length;
  const double stretched = yarn_original_length(config, parameters) * positive(parameters, "factor", 1);
  return std::max(length, static_cast<int>(std::min(stretched, kLongest)));
}

double read_rope_theta(const Config& config, const Config& parameters, double fallback) {
  const double theta = parameters.get("rope_theta", config.get("rope_theta", fallback));
  if (theta <= 1) fail("{}: rope_theta is {}, but must be more than 1", config.name(), theta);
  if (const double outer = config.get("rope_theta", theta);
      outer != theta && parameters.name().ends_with(": rope_parameters")) {
    warn_once(
        strformat("{} has rope_theta {}, but rope_parameters has {}, which is used", config.name(), outer, theta));
  }
  return theta;
}

RopeSettings read_rope(const Config& config, const Config& parameters, int head_size, double default_theta,
                       double default_share) {
  const std::string type = rope_type(parameters);
  const double theta = read_rope_theta(config, parameters, default_theta);
  const double share =
      positive(parameters, "partial_rotary_factor", positive(config, "partial_rotary_factor", default_share));
  const double factor = positive(parameters, "factor", 1);
  const int pairs = static_cast<int>(head_size * std::min(share, 2.0)) / 2;
  if (pairs < 1 || 2 * pairs > head_size) fail("{}: partial_rotary_factor {} is out of range", config.name(), share);

  // A partial rotation is normally a whole one of the leading dimensions; Gemma's keeps the full head's pairing.
  RopeSettings rope{.span = type == "proportional" ? head_size : 2 * pairs};
  std::vector<double> frequencies(pairs);
  for (int j = 0; j < pairs; ++j) frequencies[j] = std::pow(theta, -2.0 * j / rope.span);

  if (type == "linear" || type == "proportional") {
    for (double& frequency : frequencies) frequency /= factor;
  } else if (type == "llama3") {
    scale_llama3(parameters, factor, frequencies);
  } else if (type == "yarn") {
    rope.magnitude = scale_yarn(parameters, yarn_original_length(config, parameters), factor, theta, frequencies);
  } else if (type != "default") {
    fail("{}: RoPE type '{}' is not supported; expected default, linear, llama3, yarn or proportional", config.name(),
         printable(type));
  }
  divide_by_listed_factors(parameters, frequencies);
  rope.frequencies.assign(frequencies.begin(), frequencies.end());
  rope.query_scale_beta = parameters.get<double>("llama_4_scaling_beta", 0);
  rope.query_scale_period = parameters.get<int>("original_max_position_embeddings", 0);
  if (!std::isfinite(rope.magnitude) || !std::isfinite(rope.query_scale_beta) ||
      !std::ranges::all_of(rope.frequencies, [](float frequency) { return std::isfinite(frequency); })) {
    fail("{}: its scaling factors are out of range", parameters.name());
  }
  return rope;
}

Rope::Rope(Loader& loader, RopeSettings settings)
    : settings_(std::move(settings)), frequencies_(loader.floats(settings_.frequencies)) {
  if (settings_.sections.empty()) return;
  const int pairs = static_cast<int>(settings_.frequencies.size());
  std::vector<float> masks(size_t{kAxes} * 2 * pairs);
  for (int pair = 0; pair < pairs; ++pair) {
    const int axis = pair / kAxes < settings_.sections[pair % kAxes] ? pair % kAxes : 0;
    masks[2 * (axis * pairs + pair)] = masks[2 * (axis * pairs + pair) + 1] = 1;
  }
  axis_masks_ = loader.floats(masks, kAxes);
}

// Selecting by masks of 0 and 1 is exact, so a text row has the same angles whether or not its pass holds an image.
Rows Rope::multimodal_angles(Pass& pass, RowRange range) const {
  std::array<std::vector<int32_t>, kAxes> positions;
  for (const Segment& segment : pass.segments()) {
    if (segment.first_row < range.first || segment.first_row >= range.first + range.count) continue;
    for (const Row& row : pass.rows().subspan(segment.first_row, segment.rows)) {
      const std::array<int, kAxes> position = multimodal_position(segment.images, row.position);
      for (int axis = 0; axis < kAxes; ++axis) positions[axis].push_back(position[axis]);
    }
  }
  const auto turn = [&](int axis, const Rows& out) {
    pass.backend.rotary_angles(pass.backend.upload_input<int32_t>(positions[axis]), frequencies_, settings_.magnitude,
                               out);
  };
  const Rows angles = pass.scratch.f32(range.count, axis_masks_.rows.width);
  if (positions[0] == positions[1] && positions[0] == positions[2]) {
    turn(0, angles);
    return angles;
  }
  const Scratch::Scope scope(pass.scratch);
  const Rows other = pass.scratch.f32(angles.count, angles.width);
  for (int axis = 0; axis < kAxes; ++axis) {
    const Rows& part = axis == 0 ? angles : other;
    turn(axis, part);
    pass.backend.gate({.x = part, .gate = axis_masks_.rows.slice(axis, 1).repeated(part.count), .out = part});
    if (axis > 0) pass.backend.combine({.a = angles, .b = other, .out = angles});
  }
  return angles;
}

Rotation Rope::rotation(Pass& pass, RowRange range) const {
  const auto has_images = [](const Segment& segment) { return !segment.images.empty(); };
  if (axis_masks_.rows && std::ranges::any_of(pass.segments(), has_images)) {
    return {multimodal_angles(pass, range), settings_.span};
  }
  const Rows angles = pass.scratch.f32(range.count, 2 * frequencies_.rows.width);
  const auto positions = pass.upload_each<int32_t>(range, [](const Row& row) { return row.position; });
  pass.backend.rotary_angles(positions, frequencies_, settings_.magnitude, angles);
  return {angles, settings_.span};
}

DeviceSpan<const float> Rope::query_scales(Pass& pass, RowRange range) const {
  if (settings_.query_scale_beta == 0 || settings_.query_scale_period <= 0) return {};
  return pass.upload_each<float>(range, [this](const Row& row) {
    const int periods = row.position / settings_.query_scale_period;
    return 1 + settings_.query_scale_beta * std::log1p(static_cast<float>(periods));
  });
}

}  // namespace stretto
