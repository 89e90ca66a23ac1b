#pragma once

#include <dlfcn.h>

#include <initializer_list>

#include "base/error.h"

namespace stretto {

// A library that only downloads need, loaded when the first one starts. It is the system's, which knows the system's
// certificates and gets its updates. It stays loaded, since such libraries cannot be unloaded safely.
class SystemLibrary {
 public:
  SystemLibrary(const char* name, std::initializer_list<const char*> files, const char* debian_package) : name_(name) {
    for (const char* file : files) {
      handle_ = dlopen(file, RTLD_NOW | RTLD_LOCAL);
      if (handle_ != nullptr) return;
    }
    fail("downloading needs {}, which is not installed (on Debian and Ubuntu: apt install {})", name, debian_package);
  }

  template <class Function>
  Function* find(const char* function) const {
    void* symbol = dlsym(handle_, function);
    if (symbol == nullptr) fail("the installed {} has no {}", name_, function);
    return reinterpret_cast<Function*>(symbol);
  }

 private:
  const char* name_;
  void* handle_ = nullptr;
};

}  // namespace stretto
