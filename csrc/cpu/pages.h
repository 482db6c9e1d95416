#ifndef FUSEDOPS_CPU_PAGES_H
#define FUSEDOPS_CPU_PAGES_H

#include "core/layout.h"

// Asks for huge pages under a large, dense result, as NumPy does for its arrays. Faulting in a
// fresh one by small pages takes several times as long as computing it.
void fo_advise_written(const fo_operands* operands, int operand);

#endif
