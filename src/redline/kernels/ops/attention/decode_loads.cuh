// The loading warp of decode.cu, which streams keys and values into the ring.
#pragma once
#include "decode_block.cuh"

struct Loader {
  const Pipeline& pipeline;
  Cached *keys, *values;
  // `turn` is the next to fill, as Pipeline::stage counts. Turn `before` last had its stage.
  int turn = 0, before, before_phase = 1;
  bool has_wrapped = false;

  DEVICE Loader(const Pipeline& pipeline, Cached* keys, Cached* values)
      : pipeline(pipeline), keys(keys), values(values), before(pipeline.keys.stages) {}

  DEVICE u64* full(int turn) const {
    return pipeline.keys.barriers + turn % 2 * 2 * pipeline.keys.stages + turn / 2 * 2;
  }

  // Waits until the next turn's stage is free, and returns that turn.
  DEVICE int acquire() {
    const int mine = turn, turns = 2 * pipeline.keys.stages;
    barrier_wait(full(before) + 1, before_phase);
    if (++before == turns) before = 0, before_phase ^= 1, has_wrapped = true;
    if (++turn == turns) turn = 0;
    return mine;
  }

  // Starts to copy a page's first rows into the next stage. The caller then calls `publish`.
  DEVICE int copy_rows(const Cached* page, int rows) {
    const int mine = acquire();
    u8* stage = pipeline.stage(mine);
    if (elect_one()) {
      auto copy = [&](int piece, int count) {
        copy_bulk(stage + piece * PIECE_BYTES, page + piece * PIECE_ROWS * CHUNKS,
                  count * ROW_BYTES, full(mine), streaming_policy());
      };
      if (rows == PAGE_TOKENS) {
#pragma unroll
        for (int piece = 0; piece < PIECES; piece++) copy(piece, PIECE_ROWS);
      } else {
#pragma unroll 1
        for (int piece = 0; piece * PIECE_ROWS < rows; piece++)
          copy(piece, min(PIECE_ROWS, rows - piece * PIECE_ROWS));
      }
    }
    return mine;
  }

  DEVICE void publish(int turn, int rows) const {
    if (elect_one()) barrier_expect(full(turn), rows * ROW_BYTES);
  }

  // With FUSED_ROPE, this warp also makes the token's own key and value, and puts them in the cache
  // and in the stages of the last page.
  DEVICE void load_pages(const Item& item, const Arguments& arguments, const int* pages) {
    const int lane = threadIdx.x % 32, last_page = (item.end - 1) / PAGE_TOKENS;
    const bool makes_own = FUSED_ROPE && item.end > item.last;
    int upcoming = pages[min(item.begin / PAGE_TOKENS + lane, last_page)];
    RotatedHead own;
    if (makes_own) {
      const int head = HEADS + lane / LANES % 2 * KV_HEADS + item.kv_head;
      own.load_constants(arguments.rope, arguments.rope_position(item), head, false);
    }
    // The token's inputs are requested as soon as waiting for them delays no copy.
    bool needs_inputs = makes_own;
    auto request_inputs = [&](bool now) {
      if (needs_inputs && now)
        pdl_wait(), own.load(arguments.rope, item.token), needs_inputs = false;
    };
#pragma unroll 1
    for (int page = item.begin / PAGE_TOKENS, i = 0; page <= last_page; page++) {
      const size_t at = cache_index(__shfl_sync(ALL_LANES, upcoming, i), item.kv_head, 0);
      if (++i == 32) i = 0, upcoming = pages[min(page + 1 + lane, last_page)];
      const int first = page * PAGE_TOKENS, rows = min(PAGE_TOKENS, item.end - makes_own - first);
      const bool adds_own = makes_own && page == last_page;
      if (first + rows > item.cached_before) pdl_wait();
      const int key_turn = copy_rows(keys + at, rows);
      if (!adds_own) publish(key_turn, rows);
      request_inputs(has_wrapped);
      const int value_turn = copy_rows(values + at, rows);
      if (adds_own) {
        request_inputs(true);
        own.rotate(arguments.rope);
        if (lane < 2 * LANES) {
          u8* stage = pipeline.stage(own.is_value() ? value_turn : key_turn);
          own.store_cached(arguments.rope, (Cached*)(stage + row_offset(rows)));
        }
        fence_async(), __syncwarp();
        publish(key_turn, rows);
      }
      publish(value_turn, rows);
      if (adds_own && lane < 2 * LANES)
        own.store_cached(arguments.rope, (own.is_value() ? values : keys) + at + rows * CHUNKS);
    }
  }

#if PICKS
  // load_pages for picked blocks. Each of the first lanes copies one block of a stage. A block's
  // number is loaded two stages early and its page one stage early, so that no copy waits for
  // either.
  DEVICE void load_blocks(const Item& item, const int* pages, const int* picks) {
    static_assert(PIECE_ROWS % BLOCK_TOKENS == 0, "a block must lie in one piece of a stage");
    const int key = threadIdx.x % 32 * BLOCK_TOKENS;
    const int picked = min((item.position + 1) / BLOCK_TOKENS, PICKS);
    auto block_at = [&](int first) {
      const int index = (first + key) / BLOCK_TOKENS;
      return index < picked ? load_fresh(picks + index) : item.position / BLOCK_TOKENS;
    };
    pdl_wait();
    int block = block_at(item.begin), next_block = block_at(item.begin + PAGE_TOKENS);
    int page = pages[block / (PAGE_TOKENS / BLOCK_TOKENS)];
#pragma unroll 1
    for (int first = item.begin; first < item.end; first += PAGE_TOKENS) {
      const size_t at = cache_index(page, item.kv_head, block * BLOCK_TOKENS % PAGE_TOKENS);
      block = next_block, next_block = block_at(first + 2 * PAGE_TOKENS);
      page = pages[block / (PAGE_TOKENS / BLOCK_TOKENS)];
      const int rows = min(PAGE_TOKENS, item.end - first), mine = min(BLOCK_TOKENS, rows - key);
#pragma unroll
      for (int is_value = 0; is_value < 2; is_value++) {
        const int turn = acquire();
        publish(turn, rows);
        if (mine > 0)
          copy_bulk(pipeline.stage(turn) + row_offset(key), (is_value ? values : keys) + at,
                    mine * ROW_BYTES, full(turn), normal_policy());
      }
    }
  }
#endif
};
