#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <thread>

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

// How soon an interruption is noticed. Lines and results wake their threads at once.
constexpr std::chrono::milliseconds kPollInterval{100};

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

// One thread reads and submits lines while another prints, so a line that is slow to prepare delays no earlier result.
class Batch {
 public:
  explicit Batch(const BatchCommand& command)
      : input_(command.file),
        engine_(load_engine(with_defaults(command.engine, command.request))),
        max_jobs_(kLinesAheadPerSlot * engine_.info().parallel) {}

  Batch(const Batch&) = delete;
  Batch& operator=(const Batch&) = delete;
  ~Batch() { stop_reading(); }

  int run() {
    const InterruptScope interruptible;
    reader_ = std::thread([this] { read_lines(); });
    while (!interrupted()) {
      std::unique_lock lock(mutex_);
      changed_.wait_for(lock, kPollInterval, [this] { return !jobs_.empty() || !reading_; });
      if (jobs_.empty() && !reading_) break;
      if (jobs_.empty()) continue;
      Job& oldest = jobs_.front();
      show_progress();
      lock.unlock();
      if (!oldest.generation || oldest.generation->ended(kPollInterval)) print_oldest(oldest);
    }
    stop_reading();
    for (Job& job : jobs_) {
      if (job.generation) job.generation->cancel();
    }
    while (!jobs_.empty()) print_oldest(jobs_.front());
    status_.clear();
    if (input_failure_) std::rethrow_exception(input_failure_);
    if (failed_ > 0) fail("{} of {} requests failed; the first was {}", failed_, printed_, first_error_);
    return kExitSuccess;
  }

 private:
  void read_lines() {
    try {
      while (!input_.exhausted() && wait_for_room()) {
        const std::optional<std::string> line = input_.read_line(kPollInterval);
        if (!line || trim(*line).empty()) continue;
        Job job = submit(*line);
        const std::lock_guard lock(mutex_);
        jobs_.push_back(std::move(job));
        changed_.notify_all();
      }
    } catch (...) {
      input_failure_ = std::current_exception();  // The lines before it still get their results.
    }
    const std::lock_guard lock(mutex_);
    reading_ = false;
    changed_.notify_all();
  }

  // Returns whether to go on reading.
  bool wait_for_room() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return stopping_ || jobs_.size() < max_jobs_; });
    return !stopping_ && !interrupted();
  }

  void stop_reading() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    changed_.notify_all();
    if (reader_.joinable()) reader_.join();
  }

  Job submit(std::string_view line) {
    Job job{.line_number = input_.line_number()};
    try {
      job.id = parse_request(line).value("id", Json());
      job.generation = engine_.submit(line);
    } catch (const Error& error) {
      job.error = error.what();
    }
    return job;
  }

  void print_oldest(Job& oldest) {
    const std::string line = result_line(oldest);
    if (results_.is_terminal()) status_.clear();
    results_.write_json_line(line);
    ++printed_;
    const std::lock_guard lock(mutex_);
    jobs_.pop_front();
    changed_.notify_all();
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
                           reading_ ? "+" : "", failed_, static_cast<double>(tokens_) / seconds));
  }

  Input input_;
  std::exception_ptr input_failure_;
  Engine engine_;
  size_t max_jobs_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Job> jobs_;  // In the order of their lines. Adding to a deque moves no job that is in it.
  bool reading_ = true;
  bool stopping_ = false;
  std::thread reader_;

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
