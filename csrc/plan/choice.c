// Which strategies suit a slice operator's job. Each one's own plan says whether it can serve it.
#include "plan/planner.h"

static int64_t line_bytes(const fo_planner* planner) {
  return planner->operands->layout.kept[0].size * fo_input_itemsize(planner);
}

static bool is_narrow(const fo_planner* planner) {
  return line_bytes(planner) < FO_SHORTEST_PANEL_BYTES;
}

// Whether a sixth or more of the packs that the short rows strategy would load do not exist.
static bool idles_short_rows(int64_t packs) {
  const int64_t lanes = fo_ceil_pow2(fo_ceil_div(packs, FO_VECTOR_DEPTH));
  return packs > FO_WARP && fo_ceil_div(packs, lanes) * lanes * 5 >= packs * 6;
}

static bool prefers_packed(const fo_planner* planner) {
  const fo_layout* layout = &planner->operands->layout;
  if (layout->kept_count == 2) {
    const bool stores_singly =
        planner->maps &&
        (line_bytes(planner) % FO_VECTOR_BYTES != 0 ||
         (planner->has_options && fo_axis_length(planner) > FO_SHIFTED_VECTOR_AXIS));
    return line_bytes(planner) < (stores_singly ? FO_SHORTEST_PANEL_BYTES : FO_SHORTEST_LINE_BYTES);
  }
  const int64_t length = fo_axis_length(planner);
  const int64_t bytes = fo_slice_bytes(planner);
  if (!fo_is_dense_along(planner, &layout->reduced[0], FO_INPUT)) {
    // Results that are two sectors apart meet in a bank, which only a few packs a slice can bear.
    if (bytes % ((int64_t)2 * FO_SECTOR) == 0 && length > FO_WARP) return false;
    return bytes <= (int64_t)FO_LONGEST_PACKED_TRANSPOSITION_BYTES * (1 + planner->has_options);
  }
  const bool has_operands = planner->mask != FO_NO_OPERAND || planner->bias != FO_NO_OPERAND;
  const bool has_16_bits = fo_input_itemsize(planner) == 2;
  if (bytes % FO_VECTOR_BYTES != 0)
    return planner->maps || has_operands || (has_16_bits && !planner->has_options) ||
           bytes <= FO_LONGEST_UNALIGNED_ROW_BYTES;
  // A short row's tile has two packs at least. Packed, two that are written meet in a bank.
  if (planner->has_options && bytes <= (int64_t)(planner->maps ? 1 : 2) * FO_VECTOR_BYTES)
    return true;
  if (has_16_bits && bytes == FO_VECTOR_BYTES && planner->inputs == 1) return true;
  if (!planner->maps) {
    return has_16_bits && (idles_short_rows(bytes / FO_VECTOR_BYTES) ||
                           (has_operands && bytes > FO_LONGEST_UNALIGNED_ROW_BYTES));
  }
  return !planner->has_options && bytes % FO_SECTOR != 0 && bytes > FO_VECTOR_BYTES &&
         bytes <= FO_LONGEST_BYTES_OFF_SECTOR;
}

// Whether whole groups are so short that a box takes them as one run, and faster than a panel.
static bool has_small_groups(const fo_planner* planner) {
  const bool is_aligned = fo_has_vector_columns(planner);
  const int64_t most = is_aligned ? is_narrow(planner) * FO_LARGEST_STAGED_GROUP_BYTES / 2
                                  : (1 + is_narrow(planner)) * FO_LARGEST_STAGED_GROUP_BYTES;
  return planner->operands->layout.kept_count > 1 &&
         line_bytes(planner) * fo_axis_length(planner) <= most;
}

bool fo_suits_panels(const fo_planner* planner) {
  if (has_small_groups(planner)) return false;
  if (fo_has_vector_columns(planner)) return true;
  if (planner->maps && fo_axis_length(planner) < FO_SHORTEST_WRITTEN_PANEL &&
      fo_input_itemsize(planner) == 2 &&
      fo_is_dense_along(planner, planner->operands->layout.kept, FO_OUTPUT)) {
    return false;
  }
  // The ends of a row are written one by one, which only a very tall job's panels make up for.
  const bool has_costly_ends =
      planner->maps && (!planner->sums || fo_axis_length(planner) <= FO_TALL_AXIS);
  if (!planner->maps && fo_axis_length(planner) > FO_LONGEST_HELD_BOX)
    return line_bytes(planner) >= FO_SECTOR;
  return line_bytes(planner) >=
         (has_costly_ends ? FO_SHORTEST_PANEL_BYTES : FO_SHORTEST_LINE_BYTES);
}

// A box spans two kept dims at most.
static bool fills_a_box(const fo_planner* planner) {
  const fo_layout* layout = &planner->operands->layout;
  return layout->kept_count <= 2 ||
         line_bytes(planner) * layout->kept[1].size * fo_axis_length(planner) * layout->segments >=
             FO_SMALLEST_BOX_BYTES;
}

static bool prefers_general_columns(const fo_planner* planner) {
  const fo_layout* layout = &planner->operands->layout;
  const int64_t length = fo_axis_length(planner);
  if (planner->maps) {
    return fo_is_dense_along(planner, layout->kept, FO_OUTPUT) &&
           (length <= FO_LONGEST_GENERAL_COLUMN || (planner->sums && length > FO_LONGEST_HELD_BOX));
  }
  if (planner->weighs) return true;
  // The general tile keeps up with a sum of 32 bits.
  return layout->segments > 1 || (fo_input_itemsize(planner) > 2 && !is_narrow(planner) &&
                                  length >= FO_SHORTEST_SUMMED_PANEL);
}

// Whether teams are as fast as panels or boxes on a job across memory.
static bool prefers_columns(const fo_planner* planner) {
  const int64_t length = fo_axis_length(planner);
  const bool has_16_bits = fo_input_itemsize(planner) == 2;
  const int64_t stride = planner->operands->layout.reduced[0].stride[FO_INPUT];
  const bool is_aligned = fo_has_vector_columns(planner);
  if (!fo_shares_options(planner, 1)) return prefers_general_columns(planner);
  if (planner->maps && planner->has_options) return false;
  if (planner->operands->layout.segments > 1) return true;
  if (is_aligned && !planner->has_options) {
    if (planner->maps)
      return planner->sums && (length < FO_SHORTEST_HELD_PANEL || has_small_groups(planner));
    if (is_narrow(planner) && length >= FO_SHORTEST_HELD_PANEL) return false;
    return !has_16_bits || length < FO_SHORTEST_ALIGNED_PANEL || stride % FO_CACHE_LINE == 0;
  }
  if (planner->maps) {
    return planner->operands->layout.kept[0].size >= FO_WARP_SPACED_COLUMNS &&
           length < FO_SHORTEST_WRITTEN_PANEL;
  }
  if (line_bytes(planner) < FO_SHORTEST_LINE_BYTES ||
      (is_narrow(planner) && length < FO_SHORTEST_ALIGNED_PANEL)) {
    const fo_layout* layout = &planner->operands->layout;
    const bool fills_a_thread = layout->kept_count == 1 && layout->kept[0].size >= FO_SCALAR_WIDTH;
    return !is_aligned && (line_bytes(planner) >= FO_SECTOR || fills_a_thread);
  }
  if (!has_16_bits) {
    return length < FO_SHORTEST_SUMMED_PANEL || length > FO_TALL_AXIS ||
           planner->operands->layout.kept_count > 1;
  }
  // With an even stride, a panel needs half the lanes.
  return length < FO_SHORTEST_SUMMED_PANEL / (stride % FO_BANK_BYTES == 0 ? 3 : 1);
}

static bool prefers_rows(const fo_planner* planner) {
  fo_plan rows = {.peel = 0};
  fo_plan_row_access(planner, &rows);
  if (!FO_MOVES_VECTORS(rows.access)) {
    return fo_is_dense_along(planner, planner->operands->layout.reduced, FO_INPUT) &&
           fo_axis_length(planner) >=
               (rows.spacing == 1 ? FO_SHORTEST_ALIGNED_GENERAL_ROW : FO_SHORTEST_GENERAL_ROW);
  }
  if (rows.reserve > 0) return fo_slice_bytes(planner) >= FO_SHORTEST_BYTES_OUT_OF_STEP;
  if (rows.peel == 0) return true;
  return rows.access == FO_BIASED ? fo_slice_bytes(planner) >= FO_SHORTEST_PEELED_BIASED_BYTES
                                  : fo_axis_length(planner) >= FO_SHORTEST_PEELED_ROW;
}

void fo_rank_strategies(const fo_planner* planner, fo_strategy* ranking) {
  const fo_layout* layout = &planner->operands->layout;
  const int64_t length = fo_axis_length(planner);
  const bool across = fo_lies_across(layout);
  const bool is_short = across || length <= FO_REGISTER_AXIS;
  const bool is_large = layout->slices * layout->segments * length >= FO_FEWEST_STAGED_ELEMENTS &&
                        layout->slices >= FO_STAGED_SLICES;
  // L1 gathers a short row's scattered reads, but nothing gathers scattered writes.
  const bool gathers =
      !planner->maps && !across && !planner->has_options &&
      (!is_large || (fo_input_itemsize(planner) > 2 && fo_slice_bytes(planner) < FO_SECTOR));
  const bool sums_few = across && !planner->maps && length <= FO_SCALAR_WIDTH;
  const bool holds_vectors = across && fo_has_vector_columns(planner) &&
                             (!planner->has_options || length <= FO_SHIFTED_VECTOR_AXIS);
  const bool registers_lead =
      is_short && (layout->slices <= FO_TINY_SLICES || gathers || holds_vectors || sums_few);
  if (registers_lead) *ranking++ = FO_REGISTERS;
  if (prefers_packed(planner)) *ranking++ = FO_PACKED;
  if (!across) *ranking++ = FO_SHORT_ROWS;
  if (!registers_lead && (across || (is_short && !is_large))) *ranking++ = FO_REGISTERS;
  if (is_large && !(across ? prefers_columns(planner) : prefers_rows(planner))) {
    if (fo_suits_panels(planner)) *ranking++ = FO_PANELS;
    if (!across || fills_a_box(planner)) *ranking++ = FO_STAGED;
  }
  *ranking = layout->slices > 1 && (across || length < FO_SHORTEST_ROW) ? FO_COLUMNS : FO_ROWS;
}
