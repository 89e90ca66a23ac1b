#include <deque>
#include <exception>

#include "base/ascii.h"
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
      : input_(command.file),
        engine_(load_engine(with_defaults(command.engine, command.request))),
        max_jobs_(kLinesAheadPerSlot * engine_.info().parallel) {}

  int run() {
    const InterruptScope interruptible;
    while (!interrupted() && (may_read() || !jobs_.empty())) {
      submit_waiting_lines();
      if (!jobs_.empty() && has_ended(jobs_.front())) print_oldest();
      if (!jobs_.empty()) show_progress();
    }
    for (Job& job : jobs_) {
      if (job.generation) job.generation->cancel();
    }
    while (!jobs_.empty()) print_oldest();
    status_.clear();
    if (input_failure_) std::rethrow_exception(input_failure_);
    if (failed_ > 0) fail("{} of {} requests failed; the first was {}", failed_, printed_, first_error_);
    return kExitSuccess;
  }

 private:
  bool may_read() const { return !input_failure_ && !input_.exhausted(); }

  void submit_waiting_lines() {
    try {
      while (jobs_.size() < max_jobs_ && may_read() && !interrupted()) {
        const auto line = input_.read_line(jobs_.empty() ? kPollInterval : std::chrono::milliseconds(0));
        if (!line) return;
        if (!trim(*line).empty()) submit(*line);
      }
    } catch (const Error&) {
      input_failure_ = std::current_exception();  // The lines before it still get their results.
    }
  }

  void submit(std::string_view line) {
    Job& job = jobs_.emplace_back();
    job.line_number = input_.line_number();
    try {
      job.id = parse_request(line).value("id", Json());
      job.generation = engine_.submit(line);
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

  Input input_;
  std::exception_ptr input_failure_;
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
