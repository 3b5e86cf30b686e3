// table[indices[i]] += updates[i], in a fixed order and with no atomics. Defined by Op::ScatterAdd.
//
//   table    [ROWS, CHUNKS * WIDTH]
//   indices  [COUNT]                   one out of range adds nothing
//   updates  [COUNT, CHUNKS * WIDTH]
//   work     two lists of COUNT keys, then [COUNT / SLAB, CHUNKS * WIDTH] sums
//
// The updates are sorted by row, so that one thread can add all those of a row. Padding can give
// one row most of them, so the sorted list is cut into slabs that are summed apart: no thread adds
// more than SLAB + COUNT / SLAB terms.
//
// Launch: `sort_runs`, `merge_runs` MERGES times, `sum_slabs`, `add_rows`.

// A key is the row, then the update's position, so no two are equal.
INLINE u32 row_of(u64 key) { return key >> 32; }
INLINE u64* keys(u64* work, int merges) { return work + merges % 2 * KEYS_STRIDE; }
INLINE Wide<T>* slab_sums(u64* work) { return (Wide<T>*)(work + 2 * KEYS_STRIDE); }

// How many of the `count` sorted keys are below `key`. `count` is at most `limit`, a power of two.
INLINE u32 rank(const u64* sorted, u32 count, u32 limit, u64 key) {
    u32 below = 0;
    for (u32 step = limit; step > 0; step /= 2) {
        if (below + step <= count && sorted[below + step - 1] < key) below += step;
    }
    return below;
}

// A thread for each update. Sorts each run of THREADS keys by counting the smaller ones.
KERNEL(THREADS) sort_runs(const Wide<T>*, const i64* indices, const T*, u64* work) {
    AWAIT_INPUTS
    __shared__ u64 run[THREADS];
    const u64 i = thread_index();
    const u64 key = i < COUNT ? u64(row_at(indices[i], ROWS)) << 32 | i : ~0ull;
    run[threadIdx.x] = key;
    __syncthreads();  // The whole run is written.
    u32 below = 0;
    _Pragma("unroll 16") for (int other = 0; other < THREADS; ++other) below += run[other] < key;
    if (i < COUNT) keys(work, 0)[i - threadIdx.x + below] = key;
}

// WAYS threads for each key, each of which ranks it in one of the WAYS runs that are merged.
KERNEL(THREADS) merge_runs(const Wide<T>*, const i64*, const T*, u64* work, u64 launch) {
    AWAIT_INPUTS
    u64 length = THREADS;
    for (int merge = 1; merge < launch; ++merge) length *= WAYS;
    const u64* from = keys(work, launch - 1);
    const u64 i = thread_index() / WAYS, way = threadIdx.x % WAYS;
    const u64 first = i & ~(length * WAYS - 1), start = first + way * length;
    const u64 key = from[i < COUNT ? i : 0];
    u32 below = start < COUNT ? rank(from + start, min(length, COUNT - start), length, key) : 0;
    UNROLL for (int distance = WAYS / 2; distance > 0; distance /= 2) {
        below += __shfl_xor_sync(~0u, below, distance);
    }
    if (i < COUNT && way == 0) keys(work, launch)[first + below] = key;
}

// Where the keys of the same row as `sorted[i]` end. Most rows have one.
INLINE u64 end_of_row(const u64* sorted, u64 i) {
    const u64 next = u64(row_of(sorted[i]) + 1) << 32;
    if (i + 1 == COUNT || sorted[i + 1] >= next) return i + 1;
    return rank(sorted, COUNT, SEARCH_LIMIT, next);
}

// Adds this chunk of the rows `row(j)` of `from` to `sums`, for `j` from `start` to `end`.
template <class U, class Row>
INLINE void accumulate(Wide<T>* sums, const U* from, u64 chunk, u64 start, u64 end, Row row) {
    _Pragma("unroll 8") for (u64 j = start; j < end; ++j) {
        Pack<U, WIDTH> terms;
        terms.template load<true>(from + (row(j) * CHUNKS + chunk) * WIDTH);
        UNROLL for (int i = 0; i < WIDTH; ++i) sums[i] += terms[i];
    }
}

// A thread for each chunk of each slab. Sums the updates that carry on a row from the slab before.
KERNEL(THREADS) sum_slabs(const Wide<T>*, const i64*, const T* updates, u64* work) {
    AWAIT_INPUTS
    const u64* sorted = keys(work, MERGES);
    const u64 slab = thread_index() / CHUNKS, chunk = thread_index() % CHUNKS, i = slab * SLAB;
    if (slab == 0 || i >= COUNT || row_of(sorted[i - 1]) != row_of(sorted[i])) return;
    Wide<T> sums[WIDTH] = {};
    const u64 end = min(end_of_row(sorted, i), i + SLAB);
    accumulate(sums, updates, chunk, i, end, [&](u64 j) { return u32(sorted[j]); });
    store<false, WIDTH>(slab_sums(work) + (slab * CHUNKS + chunk) * WIDTH, sums);
}

// A thread for each chunk of each update. The first of each row adds them all to the table.
KERNEL(THREADS) add_rows(Wide<T>* table, const i64*, const T* updates, u64* work) {
    AWAIT_INPUTS
    const u64* sorted = keys(work, MERGES);
    const u64 i = thread_index() / CHUNKS, chunk = thread_index() % CHUNKS;
    if (i >= COUNT) return;
    const u32 row = row_of(sorted[i]);
    if (row == ROWS || (i > 0 && row_of(sorted[i - 1]) == row)) return;
    Wide<T> sums[WIDTH] = {};
    const u64 end = end_of_row(sorted, i), next_slab = i / SLAB + 1;
    const u64 own_end = min(end, next_slab * SLAB), slabs_end = (end + SLAB - 1) / SLAB;
    accumulate(sums, updates, chunk, i, own_end, [&](u64 j) { return u32(sorted[j]); });
    accumulate(sums, slab_sums(work), chunk, next_slab, slabs_end, [](u64 j) { return j; });
    store<true, WIDTH>(table + (row * CHUNKS + chunk) * WIDTH, sums);
}
