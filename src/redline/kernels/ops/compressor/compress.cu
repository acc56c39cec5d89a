// Runs one compressor. In a small step, store_latents.cu does this.
//
// A block looks at up to 32 tokens, which lie as many apart as there are blocks. That number is
// odd, so the tokens that end an entry spread evenly over the blocks.
//
//   ROW_*  the entry's format; see cache_rows.cuh
#include "compress.cuh"

KERNEL(ROW_WIDTH, POOLED < 16 ? 1024 / ROW_WIDTH : 1)
compress(Compressor compressor, Rotations rotations, Tokens tokens) {
  typedef RowFormat<ROW_WIDTH, ROW_CODED, ROW_BLOCK, ROW_SCALE_BYTES> Row;
  pdl_release();
  const int lane = threadIdx.x % 32, token = blockIdx.x + lane * gridDim.x;
  const bool is_real = token < load_fresh(tokens.count);
  const int row = is_real ? load_fresh(tokens.rows + token) : 0;
  const int end = is_real ? load_fresh(tokens.positions + token) + 1 : 0;
  for_each_lane(is_real && end % RATIO == 0, [&](int next) {
    compress_entry<Row>(compressor, __shfl_sync(ALL_LANES, row, next),
                        __shfl_sync(ALL_LANES, end, next), rotations, tokens);
  });
  if (blockIdx.x == 0) pdl_wait();
}
