#include "server/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include "statistic.h"

namespace stretto::server {
namespace {

using Counters = prometheus::Family<prometheus::Counter>;
using Histograms = prometheus::Family<prometheus::Histogram>;
using prometheus::MetricType;

// A figure that the engine keeps, as it is now.
prometheus::MetricFamily reading(const std::string& name, const char* help, MetricType type, uint64_t value) {
  prometheus::ClientMetric metric;
  metric.counter.value = metric.gauge.value = static_cast<double>(value);
  return {"stretto_" + name, help, type, {metric}};
}

}  // namespace

struct Metrics::Series {
  Counters& counters(const std::string& name, const char* help) {
    return prometheus::BuildCounter().Name("stretto_" + name).Help(help).Register(registry);
  }

  Histograms& histograms(const std::string& name, const char* help) {
    return prometheus::BuildHistogram().Name("stretto_" + name).Help(help).Register(registry);
  }

  prometheus::Histogram& timer(const std::string& name, const char* help) {
    const std::vector<double> seconds = {0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300};
    return histograms(name + "_seconds", help).Add({}, seconds);
  }

  prometheus::Registry registry;
  const std::vector<double> tokens_per_pass_bounds = {1, 1.25, 1.5, 2, 3, 4, 6, 8, 12, 16, 32, 64};

  Counters& responses = counters("http_responses_total", "HTTP responses.");
  Counters& finished = counters("requests_finished_total", "Choices that ran to their end.");
  prometheus::Counter& abandoned =
      counters("requests_abandoned_total", "Choices that were dropped: the client left, or one failed.").Add({});
  prometheus::Counter& prompt_tokens = counters("prompt_tokens_total", "Prompt tokens, cached ones too.").Add({});
  prometheus::Counter& cached_tokens = counters("cached_tokens_total", "Prompt tokens found in the cache.").Add({});
  Counters& generation_tokens = counters("generation_tokens_total", "Tokens generated.");
  Counters& drafted = counters("draft_tokens_total", "Tokens drafted.");
  Counters& accepted = counters("draft_tokens_accepted_total", "Drafted tokens that were kept.");
  Counters& denoising_steps = counters("denoising_steps_total", "Denoising passes.");
  Histograms& tokens_per_pass = histograms("tokens_per_pass", "Tokens per forward pass, of each choice.");
  prometheus::Histogram& queue_time = timer("queue", "Time in the queue.");
  prometheus::Histogram& first_token_time = timer("time_to_first_token", "Time to the first final token.");
  prometheus::Histogram& request_time = timer("request", "Time to the last token.");
};

Metrics::Metrics() : series_(std::make_unique<Series>()) {}

Metrics::~Metrics() = default;

void Metrics::count_response(std::string_view route, int status) {
  series_->responses.Add({{"route", std::string(route)}, {"status", std::to_string(status)}}).Increment();
}

void Metrics::count_first_token(Seconds since_arrival) { series_->first_token_time.Observe(since_arrival.count()); }

void Metrics::count_result(const Result& result, Seconds since_arrival) {
  Series& series = *series_;
  prometheus::Labels labels = {{"method", std::get<std::string>(result.stats.at("method"))}};
  series.prompt_tokens.Increment(static_cast<double>(result.prompt_token_ids.size()));
  series.cached_tokens.Increment(statistic(result, "cached_tokens"));
  series.generation_tokens.Add(labels).Increment(static_cast<double>(result.reply.tokens.size()));
  series.drafted.Add(labels).Increment(statistic(result, "draft_n"));
  series.accepted.Add(labels).Increment(statistic(result, "draft_n_accepted"));
  // DiffusionGemma and Nemotron each have their own name for it.
  series.denoising_steps.Add(labels).Increment(
      std::max(statistic(result, "diffusion_denoising_steps"), statistic(result, "diffusion_denoise_nfe")));
  series.tokens_per_pass.Add(labels, series.tokens_per_pass_bounds).Observe(statistic(result, "tokens_per_pass"));
  series.queue_time.Observe(statistic(result, "queue_time"));
  series.request_time.Observe(since_arrival.count());
  labels["finish_reason"] = to_string(result.finish_reason);
  series.finished.Add(labels).Increment();
}

void Metrics::count_abandoned(int choices) { series_->abandoned.Increment(choices); }

std::string Metrics::report(const EngineLoad& load) const {
  std::vector<prometheus::MetricFamily> families = {
      reading("requests_waiting", "Choices in the queue.", MetricType::Gauge, load.waiting),
      reading("requests_running", "Choices being generated.", MetricType::Gauge, load.running),
      reading("passes_total", "Forward passes, each shared by all that run.", MetricType::Counter, load.passes),
      reading("preemptions_total", "Choices set aside for lack of cache.", MetricType::Counter, load.preemptions),
      reading("cache_limit_bytes", "The most that the cache may take.", MetricType::Gauge, load.cache_bytes_limit),
      reading("cache_used_bytes", "Cache held by requests and prefixes.", MetricType::Gauge, load.cache_bytes_used),
      reading("cache_prefix_bytes", "Cache held for prefixes.", MetricType::Gauge, load.cache_bytes_prefix),
  };
  for (prometheus::MetricFamily& family : series_->registry.Collect()) families.push_back(std::move(family));
  return prometheus::TextSerializer().Serialize(families);
}

}  // namespace stretto::server
