// Lets tests and tuning force a plan and read the one that ran. Not safe beside other threads.
#include "python/binding.h"

static const char* const STRATEGIES[] = {
    [FO_SERIAL] = "serial", [FO_REGISTERS] = "registers", [FO_STAGED] = "staged",
    [FO_PACKED] = "packed", [FO_PANELS] = "panels",       [FO_SHORT_ROWS] = "short_rows",
    [FO_ROWS] = "rows",     [FO_COLUMNS] = "columns"};
static const char* const ACCESSES[] = {
    [FO_VECTOR] = "vector", [FO_SCALED] = "scaled", [FO_BIASED] = "biased",
    [FO_SCALAR] = "scalar", [FO_SINGLE] = "single", [FO_GENERAL] = "general",
    [FO_WIDE] = "wide"};
static const char* const JOINS[] = {
    [FO_UNJOINED] = "unjoined", [FO_CLUSTER] = "cluster", [FO_GRID] = "grid"};

// As a tuple, with None for a number that has no name.
static bool add_names(PyObject* module, const char* title, const char* const* names, int count) {
  PyObject* tuple = PyTuple_New(count);
  for (int i = 0; tuple && i < count; ++i) {
    PyObject* name = Py_BuildValue("z", names[i]);
    if (!name || PyTuple_SetItem(tuple, i, name) != 0) Py_CLEAR(tuple);
  }
  const bool added = PyModule_AddObjectRef(module, title, tuple) == 0;
  Py_XDECREF(tuple);
  return added;
}

bool fo_add_plan_names(PyObject* module) {
#define ADD(names) add_names(module, #names, names, sizeof(names) / sizeof *(names))
  return ADD(STRATEGIES) && ADD(ACCESSES) && ADD(JOINS);
}

PyObject* fo_py_override(PyObject* module, PyObject* args, PyObject* keywords) {
  (void)module;
  static char* names[] = {"strategy",
                          "access",
                          "join",
                          "threads",
                          "lanes",
                          "splits",
                          "groups",
                          "thread_bytes",
                          "resident_tiles",
                          "max_cluster",
                          "multiprocessors",
                          "backend",
                          "no_early_launch",
                          "records",
                          "instruction_set",
                          NULL};
  fo_overrides chosen = {.records = false};
  fo_plan_request* request = &chosen.request;
  PyObject* backend = NULL;
  int no_early_launch = 0;
  int records = 0;
  int instruction_set = 0;
  if (!PyArg_ParseTupleAndKeywords(
          args, keywords, "|$iiiiiiiiiiiOppi", names, &request->strategy, &request->access,
          &request->join, &request->threads, &request->lanes, &request->splits, &request->groups,
          &request->thread_bytes, &request->resident_tiles, &chosen.max_cluster,
          &chosen.multiprocessors, &backend, &no_early_launch, &records, &instruction_set)) {
    return NULL;
  }
  chosen.cpu_stand_in = backend ? PyLong_AsVoidPtr(backend) : NULL;
  if (PyErr_Occurred()) return NULL;
  if (!fo_cpu_instruction_set(instruction_set)) {
    return PyErr_Format(PyExc_ValueError, "this processor has no instruction set %d",
                        instruction_set);
  }
  fo_cpu_choose(instruction_set);
  chosen.no_early_launch = no_early_launch;
  chosen.records = records;
  fo_py_overrides = chosen;
  Py_RETURN_NONE;
}

PyObject* fo_py_instruction_sets(PyObject* module, PyObject* unused) {
  (void)module, (void)unused;
  PyObject* names = PyList_New(0);
  for (int rank = 0; names && fo_cpu_instruction_set(rank); ++rank) {
    PyObject* name = PyUnicode_FromString(fo_cpu_instruction_set(rank));
    if (!name || PyList_Append(names, name) != 0) Py_CLEAR(names);
    Py_XDECREF(name);
  }
  return names;
}

PyObject* fo_py_last_plan(PyObject* module, PyObject* unused) {
  (void)module, (void)unused;
  const fo_plan* plan = &fo_py_overrides.last_plan;
  return Py_BuildValue("{si,si,si,si,si,si,si,si,si,si,sL,sn}", "strategy", plan->strategy,
                       "access", plan->access, "join", plan->join, "threads", plan->threads,
                       "lanes", plan->lanes, "splits", plan->splits, "rounds", plan->staging.rounds,
                       "peel", plan->peel, "resident_tiles", plan->cached_tiles + 1, "shared_bytes",
                       plan->shared_bytes, "blocks", (long long)plan->blocks, "workspace_bytes",
                       (Py_ssize_t)plan->workspace_bytes);
}
