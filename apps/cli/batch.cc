#include <deque>

#include "base/error.h"
#include "cli/input.h"
#include "cli/interrupt.h"
#include "cli/request.h"
#include "cli/status_line.h"

namespace stretto::cli {
namespace {

using Clock = std::chrono::steady_clock;

// Reading ahead keeps the engine full while the oldest request, which holds back the output, runs long.
constexpr size_t kLinesAheadPerSlot = 32;

// How soon a new line or an interruption is noticed.
constexpr std::chrono::milliseconds kPollInterval{10};

constexpr std::string_view kBlanks = " \t";
constexpr size_t kQuotedBytes = 40;

// The usual mistake is a JSON array or an indented object, about which a syntax error would say little.
Json parse_request(std::string_view line) {
  line.remove_prefix(line.find_first_not_of(kBlanks));
  if (!line.starts_with('{') || line == "{") {
    reject("expected a JSON object on one line, not '{}'", line.substr(0, kQuotedBytes));
  }
  return parse_json(line, "the request");
}

struct Job {
  int64_t line_number = 0;
  Json id;
  std::optional<Generation> generation;  // Unset if the line was refused.
  std::string error;
};

class Batch {
 public:
  explicit Batch(const BatchCommand& command)
      : defaults_(make_request(command.request)),
        input_(command.file),
        engine_(load_engine(command.engine)),
        max_jobs_(kLinesAheadPerSlot * command.engine.parallel) {}

  int run() {
    const InterruptScope interruptible;
    while (!interrupted() && !(input_.exhausted() && jobs_.empty())) {
      submit_waiting_lines();
      if (!jobs_.empty() && has_ended(jobs_.front())) print_oldest();
      if (!jobs_.empty()) show_progress();
    }
    for (Job& job : jobs_) {
      if (job.generation) job.generation->cancel();
    }
    while (!jobs_.empty()) print_oldest();
    status_.clear();
    if (failed_ > 0) fail("{} of {} requests failed; the first was {}", failed_, printed_, first_error_);
    return kExitSuccess;
  }

 private:
  void submit_waiting_lines() {
    while (jobs_.size() < max_jobs_ && !interrupted()) {
      const auto line = input_.read_line(jobs_.empty() ? kPollInterval : std::chrono::milliseconds(0));
      if (!line) return;
      if (line->find_first_not_of(kBlanks) != std::string::npos) submit(*line);
    }
  }

  void submit(std::string_view line) {
    Job& job = jobs_.emplace_back();
    job.line_number = input_.line_number();
    try {
      Json request = parse_request(line);
      for (const auto& [name, value] : defaults_.items()) {
        if (!request.contains(name)) request[name] = value;
      }
      if (request.contains("id")) job.id = request["id"];
      job.generation = engine_.submit(dump_json(request));
    } catch (const Error& error) {
      job.error = error.what();
    }
  }

  static bool has_ended(Job& job) {
    try {
      return !job.generation || (job.generation->ready(kPollInterval) && !job.generation->next());
    } catch (const Error&) {
      return true;  // The result repeats the error.
    }
  }

  void print_oldest() {
    const std::string line = result_line(jobs_.front());
    if (results_.is_terminal()) status_.clear();
    results_.write_json_line(line);
    jobs_.pop_front();
    ++printed_;
  }

  std::string result_line(Job& job) {
    try {
      if (job.generation) {
        const Result& result = job.generation->result();
        tokens_ += result.reply.tokens.size();
        return result.json;
      }
    } catch (const Error& error) {
      job.error = error.what();
    }
    const std::string error = strformat("line {}: {}", job.line_number, job.error);
    if (failed_++ == 0) first_error_ = error;
    return dump_json({{"id", job.id}, {"error", error}});
  }

  void show_progress() {
    const double seconds = std::chrono::duration<double>(Clock::now() - start_).count();
    status_.show(strformat("{} of {}{} done, {} failed, {:.0f} tokens per second", printed_, printed_ + jobs_.size(),
                           input_.exhausted() ? "" : "+", failed_, static_cast<double>(tokens_) / seconds));
  }

  Json defaults_;
  Input input_;
  Engine engine_;
  size_t max_jobs_;
  std::deque<Job> jobs_;  // In the order of their lines.
  Output results_ = Output::results();
  StatusLine status_;
  Clock::time_point start_ = Clock::now();
  size_t printed_ = 0;
  size_t failed_ = 0;
  size_t tokens_ = 0;
  std::string first_error_;
};

}  // namespace

int run(const BatchCommand& command) { return Batch(command).run(); }

}  // namespace stretto::cli
