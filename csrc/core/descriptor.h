// Each family lists its operators once, as X(name, traits...). From that list come an id for each,
// a constant fo_NAME_op that holds its traits, its entry in each back end's switch, and its
// binding. All other code asks the traits, and never which operator it has.
#ifndef FUSEDOPS_CORE_DESCRIPTOR_H
#define FUSEDOPS_CORE_DESCRIPTOR_H

#include <stdbool.h>

// A constant whose members both compilers can fold.
#ifdef __cplusplus
#define FO_CONSTANT inline constexpr
#else
#define FO_CONSTANT static const
#endif

#define FO_LIST_ID(name, ...) FO_ID_##name,
#define FO_DESCRIBE(type, name, ...) \
  FO_CONSTANT type fo_##name##_op = {.id = FO_ID_##name, __VA_ARGS__};

#endif
