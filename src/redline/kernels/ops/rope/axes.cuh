// Rope's three position axes (M-RoPE), for a model that sees. `ImageTables` in kernels/batch.py
// describes the table.
//
//   IMAGE_SLOTS   the entries of one row in that table; 0 or undefined for a model without images
//   ROTATED       the rotated dimensions of a head
//   ROW_PAIRS, COLUMN_PAIRS  how many pairs of dimensions turn with an image's row, and its column
#pragma once
#include "common.cuh"

#if IMAGE_SLOTS
struct alignas(16) ImageEntry {
  int start, end, columns, shift;
};

struct Axes {
  int time, row, column;

  DEVICE bool are_equal() const { return row == time && column == time; }

  // The axes take turns, until the row and the column have their numbers of pairs.
  DEVICE int of_pair(int pair) const {
    if (pair % 3 == 1 && pair < 3 * ROW_PAIRS) return row;
    return pair % 3 == 2 && pair < 3 * COLUMN_PAIRS ? column : time;
  }

  // Loads the cosines and sines of eight pairs, from the table `rotations`.
  DEVICE void load_angles(float* cos, float* sin, const float* rotations, int first_pair) const {
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const float* angle = rotations + (size_t)of_pair(first_pair + i) * ROTATED + first_pair + i;
      cos[i] = angle[0], sin[i] = angle[ROTATED / 2];
    }
  }
};

DEVICE Axes axes_of(const ImageEntry* table, int row, int position) {
  const ImageEntry* entry = table + (size_t)row * IMAGE_SLOTS;
  ImageEntry image = load_record(entry);
  while (position < image.start) image = load_record(++entry);
  if (position >= image.end)
    return {position - image.shift, position - image.shift, position - image.shift};
  const int time = image.start - load_fresh(&entry[1].shift), index = position - image.start;
  return {time, time + index / image.columns, time + index % image.columns};
}

// The same for a position that follows all the request's images, with one load.
DEVICE int position_after_images(const ImageEntry* table, int row, int position) {
  return max(position - load_fresh(&table[(size_t)row * IMAGE_SLOTS].shift), 0);
}
#endif
