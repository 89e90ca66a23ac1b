// What the operating system lets this process use, container limits included.
#pragma once

#include <cstddef>

namespace stretto::cpu {

// Physical cores: a second thread on a core adds no arithmetic units and no bandwidth.
int usable_cores();

// Free memory, and file cache that would give way, within the limits on the control group's memory and on address
// space.
size_t available_memory();

}  // namespace stretto::cpu
