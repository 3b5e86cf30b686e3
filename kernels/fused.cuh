// The loops and folds that generated kernels are written in. The constants come from `Layout`.
//
// A block is HEIGHT rows of LANES threads. A thread takes DEPTH rows at a time, and from each
// CHUNKS runs of WIDTH columns. The grid is GROUPS blocks down and TILES across; each block walks
// down the rows, so that it can keep its share of a column's sum in registers.
//
// A product's epilogue is instead the threads from FIRST_THREAD on, in a block of the product. Its
// groups are that product's tiles, of GROUP_ROWS consecutive rows.

constexpr int THREADS = LANES * HEIGHT, WARPS = (LANES + 31) / 32;
// The columns that a row's threads cover at once.
constexpr Index SPAN = LANES * CHUNKS * WIDTH;

constexpr bool IS_EPILOGUE = FIRST_THREAD > 0;
constexpr Index BAND_ROWS = HEIGHT * DEPTH;

INLINE u32 thread() { return threadIdx.x - FIRST_THREAD; }
INLINE int lane() { return HEIGHT == 1 ? thread() : thread() % LANES; }
INLINE int level() { return HEIGHT == 1 ? 0 : thread() / LANES; }

// A block's place in the grid.
struct Block {
    Index group, left;

    static INLINE Block launched() { return {Index(blockIdx.x / TILES), Index(blockIdx.x % TILES) * SPAN}; }
    INLINE Index bottom() const { return IS_EPILOGUE ? min((group + 1) * GROUP_ROWS, ROWS) : ROWS; }
};

INLINE void block_barrier() {
    if constexpr (IS_EPILOGUE) asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory");
    else __syncthreads();
}

#define EACH_BAND                                                                                \
    _Pragma("unroll 1") for (Index top = block.group * GROUP_ROWS + level(); top < block.bottom(); \
                             top += IS_EPILOGUE ? BAND_ROWS : GROUPS * BAND_ROWS)
#define EACH_ROW                                \
    UNROLL for (int u = 0; u < DEPTH; ++u)      \
    if (const Index row = top + u * HEIGHT; (!IS_EPILOGUE && ROWS % BAND_ROWS == 0) || row < block.bottom())
// For a row that is too long to hold.
#define EACH_SPAN \
    _Pragma("unroll 1") for (Index left = lane() * WIDTH; left < COLUMNS; left += SPAN)
#define EACH_CHUNK                              \
    UNROLL for (int k = 0; k < CHUNKS; ++k)     \
    if (const Index column = left + k * LANES * WIDTH; is_within(column, k))
#define EACH_OF_WHOLE UNROLL for (int i = 0; i < WIDTH; ++i)
#define EACH_ELEMENT EACH_OF_WHOLE if (COLUMNS % WIDTH == 0 || column + i < COLUMNS)

// A row's last chunk may be cut short.
INLINE bool is_whole(Index column) { return COLUMNS % WIDTH == 0 || column + WIDTH <= COLUMNS; }

// All but the last comparison are known when compiling.
INLINE bool is_within(Index column, int k) {
    if (COLUMNS > 0 && COLUMNS % SPAN == 0) return true;
    return (COLUMNS <= SPAN && (k + 1) * LANES * WIDTH <= COLUMNS) || column < COLUMNS;
}

// An axis's coordinate in a row-major index. Unsigned division by a constant is the cheaper kind.
INLINE Index over(Index index, Unsigned inner) { return Unsigned(index) / inner; }
INLINE Index digit(Index index, Unsigned inner, Unsigned size) {
    return Unsigned(index) / inner % size;
}

template <bool ADD, class T> INLINE void store_chunk(T* to, const Wide<T>* values, Index column) {
    if (is_whole(column)) return store<ADD, WIDTH>(to, values);
    EACH_ELEMENT store<ADD>(to + i, values[i]);
}

// Asks for what is read later, so that it is in the L2 cache by then.
INLINE void prefetch_line(const void* from) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
}

// What follows needs a whole row in one block: LANES is a power of two or a multiple of 32.

INLINE u32 row_mask() {
    return LANES >= 32 ? ~0u : ((1u << LANES % 32) - 1) << threadIdx.x % 32 / LANES * LANES;
}

// Waits for the threads of one row alone, so that one row's loads overlap another's arithmetic.
INLINE void row_barrier() {
    if constexpr (LANES <= 32) __syncwarp(row_mask());
    else if constexpr (HEIGHT == 1) __syncthreads();
    else asm volatile("bar.sync %0, %1;" ::"r"(level() + 1), "n"(LANES) : "memory");
}

// The last band may have too few rows. Threads that it leaves out pass a row's barriers all the
// same: compute-sanitizer's racecheck sees false hazards unless a block's warps pass equally many.
template <int BARRIERS> INLINE void pass_barriers_of_missing_row() {
    static_assert(DEPTH == 1, "a band is HEIGHT rows");
    if constexpr (WARPS > 1 && ROWS % HEIGHT != 0) {
        if (Block::launched().group != ROWS / HEIGHT % GROUPS || level() < ROWS % HEIGHT) return;
        UNROLL for (int i = 0; i < BARRIERS; ++i) row_barrier();
    }
}

// A butterfly, so that every thread ends with the same bits.
template <class T, class Fold> INLINE T fold_warp(T x, Fold fold) {
    UNROLL for (int distance = 16; distance > 0; distance /= 2) {
        if (distance < LANES) x = fold(x, __shfl_xor_sync(row_mask(), x, distance));
    }
    return x;
}

// Folds a value from each thread of a row: `offer`, then `row_barrier` if WARPS > 1, then `result`.
// Rows alternate between the two turns, because a warp may be one row ahead of its neighbours.
template <class T> struct Exchange {
    T slots[2][WARPS > 1 ? HEIGHT : 1][WARPS];

    template <class Fold> INLINE void offer(T& x, int turn, Fold fold) {
        x = fold_warp(x, fold);
        if (WARPS > 1 && lane() % 32 == 0) slots[turn][level()][lane() / 32] = x;
    }

    template <class Fold> INLINE T result(T x, T identity, int turn, Fold fold) const {
        if constexpr (WARPS > 8) {
            const int warp = lane() % 32;
            return fold_warp(warp < WARPS ? slots[turn][level()][warp] : identity, fold);
        } else if constexpr (WARPS > 1) {
            x = slots[turn][level()][0];
            UNROLL for (int warp = 1; warp < WARPS; ++warp) x = fold(x, slots[turn][level()][warp]);
        }
        return x;
    }
};

struct Sum {
    template <class T> INLINE T operator()(T a, T b) const { return add(a, b); }
};

struct Max {
    template <class T> INLINE T operator()(T a, T b) const { return larger(a, b); }
};

// Column sums. Each group leaves its share in `partials`, [sums, GROUPS, PADDED_COLUMNS], and a
// second launch adds the shares. Both add in a fixed order.

constexpr i64 PADDED_COLUMNS = (COLUMNS + WIDTH - 1) / WIDTH * WIDTH;

INLINE float* share(float* partials, int sum, Index group) {
    return partials + (i64(sum) * GROUPS + group) * PADDED_COLUMNS;
}

__shared__ __align__(16) float stacked[HEIGHT][LANES * WIDTH];

// Adds up the block's rows of threads, and calls `emit(column, total)` once for each column.
template <class Emit>
INLINE void sum_block(Block block, const float (&sums)[CHUNKS][WIDTH], Emit emit) {
    UNROLL for (int k = 0; k < CHUNKS; ++k) {
        block_barrier();  // The last chunk has been read.
        store<false, WIDTH>(&stacked[level()][lane() * WIDTH], sums[k]);
        block_barrier();  // This one has been written.
        for (int x = thread(); x < LANES * WIDTH; x += THREADS) {
            float total = 0;
            _Pragma("unroll 16") for (int y = 0; y < HEIGHT; ++y) total += stacked[y][x];
            const Index column = block.left + k * LANES * WIDTH + x;
            if (column < COLUMNS) emit(column, total);
        }
    }
}

// The second launch: FINISH_HEIGHT threads to a column. Calls `emit(column, totals)`.
template <int SUMS, class Emit> INLINE void sum_shares(float* partials, Emit emit) {
    __shared__ float table[SUMS][FINISH_HEIGHT][FINISH_LANES];
    const int x = threadIdx.x % FINISH_LANES, y = threadIdx.x / FINISH_LANES;
    const Index column = Index(blockIdx.x) * FINISH_LANES + x;
    float totals[SUMS] = {};
    _Pragma("unroll 8") for (Index first = 0; first < GROUPS; first += FINISH_HEIGHT) {
        UNROLL for (int s = 0; s < SUMS; ++s) {
            if (first + y < GROUPS && column < COLUMNS)
                totals[s] += share(partials, s, first + y)[column];
        }
    }
    UNROLL for (int s = 0; s < SUMS; ++s) table[s][y][x] = totals[s];
    __syncthreads();  // Every thread's part is in the table.
    if (y > 0 || column >= COLUMNS) return;
    UNROLL for (int s = 0; s < SUMS; ++s) {
        UNROLL for (int other = 1; other < FINISH_HEIGHT; ++other) totals[s] += table[s][other][x];
    }
    emit(column, totals);
}
