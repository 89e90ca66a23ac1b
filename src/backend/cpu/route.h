#pragma once

#include "backend/cpu/machine.h"
#include "backend/routing.h"

namespace stretto::cpu {

void route(Machine& machine, const Route& op);

}  // namespace stretto::cpu
