#pragma once

#include "backend/cpu/machine.h"
#include "backend/delta_net.h"

namespace stretto::cpu {

size_t delta_net_layer_bytes(const DeltaNetShape& shape);
void delta_net(Machine& machine, const DeltaNet& op, Scratch& shared);

}  // namespace stretto::cpu
