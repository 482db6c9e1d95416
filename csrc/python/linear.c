// A linear loss's products and rescaling for Python: see fusedops/_C.pyi.
#include "ops/linear/products.h"

#include "python/reader.h"

FO_FASTCALL(fo_py_product) {
  (void)module;
  reader r;
  start_reading(&r, args, count, 9);
  fo_product_call call;
  call.left = take_tensor(&r, "left");
  call.right = take_tensor(&r, "right");
  call.bias = take_optional(&r, "bias");
  call.result = take_tensor(&r, "result");
  call.workspace = take_tensor(&r, "workspace");
  call.accumulates = take_flag(&r);
  call.tf32 = take_flag(&r);
  fo_py_host h;
  if (!open_host(&r, &h)) return NULL;
  return finish(&h, fo_multiply(&call, &h.host, &h.error));
}

FO_FASTCALL(fo_py_rescale) {
  (void)module;
  reader r;
  start_reading(&r, args, count, 4);
  const fo_tensor* values = take_tensor(&r, "values");
  const fo_tensor* factor = take_tensor(&r, "factor");
  fo_py_host h;
  if (!open_host(&r, &h)) return NULL;
  return finish(&h, fo_rescale(values, factor, &h.host, &h.error));
}
