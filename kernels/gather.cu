// out[i] = table[indices[i]]. Defined by Op::Gather.
//
//   table    [ROWS, CHUNKS * WIDTH]
//   indices  [COUNT]                  one out of range gives a row of MISSING, as 32-bit words
//   out      [COUNT, CHUNKS * WIDTH]
//
// Launch: a thread for each WIDTH values of `out`.
KERNEL(THREADS) gather(const T* table, const i64* indices, T* out) {
    AWAIT_INPUTS
    const u64 i = thread_index();
    if (i >= COUNT * CHUNKS) return;
    const i64 row = row_at(indices[i / CHUNKS], ROWS);
    Pack<T, WIDTH> chunk;
    UNROLL for (int w = 0; w < chunk.WORDS; ++w) chunk.words[w] = MISSING;
    if (row < ROWS) chunk.load(table + (row * CHUNKS + i % CHUNKS) * WIDTH);
    chunk.store(out + i * WIDTH);
}
