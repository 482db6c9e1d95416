// The choice of instruction set.
#ifndef FUSEDOPS_CPU_BACKEND_H
#define FUSEDOPS_CPU_BACKEND_H

// Those that this processor has, best first. Null past the last.
const char* fo_cpu_instruction_set(int rank);

// For tests: makes every later call use the one of that rank, which must exist.
void fo_cpu_choose(int rank);

#endif
