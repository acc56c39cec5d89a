// Runs one compressor, with one block per token. In a small step, store_latents.cu does this.
//
//   ROW_*  the entry's format; see cache_rows.cuh
#include "compress.cuh"

KERNEL(ROW_WIDTH, 1)
compress(Compressor compressor, Rotations rotations, Tokens tokens) {
  typedef RowFormat<ROW_WIDTH, ROW_CODED, ROW_BLOCK, ROW_SCALE_BYTES> Row;
  pdl_release();
  compress_entry<Row>(compressor, blockIdx.x, rotations, tokens);
}
