// stretto._core: the C API, with the GIL released while it waits, and Ctrl-C noticed.

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "stretto/stretto.h"

namespace nb = nanobind;

namespace {

constexpr int kSignalCheckMs = 50;

void check(stretto_status status) {
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  if (status >= 0) return;
  const char* name = status == STRETTO_INVALID_ARGUMENT ? "InvalidArgumentError"
                     : status == STRETTO_BUSY           ? "BusyError"
                                                        : "Error";
  const std::string message = stretto_last_error();
  const nb::object text = nb::bytes(message.data(), message.size()).attr("decode")("utf-8", "replace");
  PyErr_SetObject(nb::module_::import_("stretto._types").attr(name).ptr(), text.ptr());
  throw nb::python_error();
}

template <class Function>
stretto_status without_gil(Function function) {
  const nb::gil_scoped_release released;
  return function();
}

// Calls a function that fills a buffer, a second time if the first guess at the size was too small.
template <class Container, class Function>
Container fill(size_t guess, Function function) {
  Container items;
  size_t size = guess;
  do {
    items.resize(size);
    check(without_gil([&] { return function(items.data(), items.size(), &size); }));
  } while (size > items.size());
  items.resize(size);
  return items;
}

struct Generation {
  std::unique_ptr<stretto_generation, decltype(&stretto_generation_free)> handle{nullptr, &stretto_generation_free};

  std::optional<std::string> next() const {
    const stretto_event* event = nullptr;
    stretto_status status = STRETTO_TIMEOUT;
    while (status == STRETTO_TIMEOUT) {
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
      status = without_gil([&] { return stretto_next(handle.get(), kSignalCheckMs, &event); });
    }
    check(status);
    return status == STRETTO_DONE ? std::nullopt : std::optional<std::string>(event->json);
  }

  std::string result() const {
    const char* json = nullptr;
    check(without_gil([&] { return stretto_result(handle.get(), &json); }));
    return json;
  }
};

// An exception from the callback or a signal handler stays set, and `check` raises it.
int report_progress(void* callback, const char* file, uint64_t done, uint64_t total) {
  const nb::gil_scoped_acquire acquired;
  if (PyErr_CheckSignals() != 0) return 1;
  try {
    if (const nb::object& function = *static_cast<nb::object*>(callback); !function.is_none())
      function(file, done, total);
    return 0;
  } catch (nb::python_error& error) {
    error.restore();
    return 1;
  }
}

class Engine {
 public:
  Engine(const std::string& options, nb::object on_progress) {
    stretto_engine* opened = nullptr;
    const stretto_status status =
        without_gil([&] { return stretto_engine_open(options.c_str(), report_progress, &on_progress, &opened); });
    handle_.reset(opened);
    check(status);
  }

  std::string info() const { return stretto_engine_info(handle_.get()); }

  std::vector<int32_t> tokenize(const std::string& request) const {
    return fill<std::vector<int32_t>>(request.size(), [&](int32_t* tokens, size_t capacity, size_t* count) {
      return stretto_tokenize(handle_.get(), request.c_str(), tokens, capacity, count);
    });
  }

  std::string detokenize(const std::vector<int32_t>& tokens) const {
    return fill<std::string>(8 * tokens.size(), [&](char* text, size_t capacity, size_t* size) {
      return stretto_detokenize(handle_.get(), tokens.data(), tokens.size(), text, capacity, size);
    });
  }

  Generation submit(const std::string& request) const {
    Generation generation;
    stretto_generation* submitted = nullptr;
    const stretto_status status =
        without_gil([&] { return stretto_submit(handle_.get(), request.c_str(), &submitted); });
    generation.handle.reset(submitted);
    check(status);
    return generation;
  }

 private:
  std::unique_ptr<stretto_engine, decltype(&stretto_engine_close)> handle_{nullptr, &stretto_engine_close};
};

}  // namespace

// NOLINTNEXTLINE(performance-unnecessary-value-param): the macro's signature.
NB_MODULE(_core, module) {
  module.def("version", &stretto_version);
  nb::class_<Generation>(module, "Generation")
      .def("next", &Generation::next)
      .def("result", &Generation::result)
      .def("cancel", [](const Generation& generation) { stretto_cancel(generation.handle.get()); });
  nb::class_<Engine>(module, "Engine")
      .def(nb::init<const std::string&, nb::object>(), nb::arg("options"), nb::arg("on_progress").none())
      .def("info", &Engine::info)
      .def("tokenize", &Engine::tokenize)
      .def("detokenize", &Engine::detokenize)
      .def("submit", &Engine::submit);
}
