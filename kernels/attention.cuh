// What both directions of our own attention are written in. Defined by Attention::expand.
//
// A block *owns* ROWS tokens of one head, 16 for each warp, and goes through the *other* tokens a
// TILE at a time: it owns queries and goes through the keys, or the reverse. So each result is
// summed by one warp, in a fixed order, and no memory is needed for each pair of tokens. Where a
// head's sums would not fit in registers, several blocks each take a *part* of its columns.
//
// Scores are in units of log 2. A query's statistic is its log-sum-exp, or +∞ if it sees no key.

constexpr int THREADS = 2 * ROWS, GROUP = HEADS / KV_HEADS;
// Rows of shared memory are 16 bytes longer than a padded head, so that they start in other banks.
constexpr int PITCH = PADDED_SIZE + 8;
constexpr float LOG2_E = 1.44269504f;
#define INFINITE __uint_as_float(0x7f800000)

extern __shared__ __align__(16) T shared_rows[];

// Each tile of the other tokens is two matrices. They precede the one or two that a block owns.
INLINE T* other_rows(int stage, int which) { return shared_rows + (2 * stage + which) * TILE * PITCH; }
INLINE T* own_rows(int which) { return other_rows(STAGES, 0) + which * ROWS * PITCH; }
INLINE T* warp_rows(int which) { return own_rows(which) + threadIdx.x / 32 * 16 * PITCH; }

INLINE int lane() { return threadIdx.x % 32; }

// A tensor of [batch, tokens, heads, SIZE].
template <int LENGTH, i64 SEQUENCE_STRIDE, i64 TOKEN_STRIDE, i64 HEAD_STRIDE> struct Heads {
    T* start;

    INLINE T* at(int sequence, int token, int head) const {
        return start + sequence * SEQUENCE_STRIDE + token * TOKEN_STRIDE + head * HEAD_STRIDE;
    }

    // Starts to copy COUNT tokens. Zeros pad them in both directions.
    template <int COUNT> INLINE void fetch(T* to, int sequence, int first, int head) const {
        constexpr int CHUNKS = PADDED_SIZE / 8;
        const T* from = at(sequence, first, head);
        UNROLL for (int done = 0; done < COUNT * CHUNKS; done += THREADS) {
            const int row = (done + threadIdx.x) / CHUNKS, column = (done + threadIdx.x) % CHUNKS * 8;
            const bool wanted = first + row < LENGTH && column < SIZE;
            if (COUNT * CHUNKS % THREADS != 0 && row >= COUNT) break;
            start_copy(to + row * PITCH + column, from + (wanted ? row * TOKEN_STRIDE + column : 0), wanted);
        }
    }
};

// A block's share of the work. The latest tokens come first, since causal queries there see most.
template <int LENGTH, int HEAD_COUNT, int PARTS> struct Share {
    static constexpr int WIDTH = PADDED_SIZE / PARTS, BLOCKS = (LENGTH + ROWS - 1) / ROWS;
    const int left = blockIdx.x % PARTS * WIDTH;
    const int top = (BLOCKS - 1 - blockIdx.x / PARTS % BLOCKS) * ROWS;
    const int head = blockIdx.x / (PARTS * BLOCKS) % HEAD_COUNT;
    const int sequence = blockIdx.x / (PARTS * BLOCKS * HEAD_COUNT);

    INLINE int warp_top() const { return top + threadIdx.x / 32 * 16; }
    INLINE bool is_idle() const { return warp_top() >= LENGTH; }
    // The token of a lane's upper or lower sums.
    INLINE int token(int half) const { return warp_top() + lane() / 4 + 8 * half; }
    // One lane of one part writes what there is only one of for a token.
    INLINE bool speaks_for_token() const { return left == 0 && lane() % 4 == 0; }

    // Writes `sums`, each row times its factor, by way of the warp's own rows of shared memory.
    template <class To>
    INLINE void write(To to, const float (&sums)[WIDTH / 8][4], const float (&factors)[2]) const {
        T* rows = warp_rows(0);
        __syncwarp();  // The warp has read what the rows held.
        UNROLL for (int n = 0; n < WIDTH / 8; ++n) UNROLL for (int half = 0; half < 2; ++half) {
            const float pair[] = {sums[n][2 * half] * factors[half], sums[n][2 * half + 1] * factors[half]};
            store<false, 2>(rows + (lane() / 4 + 8 * half) * PITCH + 8 * n + lane() % 4 * 2, pair);
        }
        __syncwarp();  // The rows are whole.
        UNROLL for (int i = 0; i < WIDTH / 16; ++i) {
            const int row = (32 * i + lane()) / (WIDTH / 8), column = (32 * i + lane()) % (WIDTH / 8) * 8;
            Pack<T, 8> chunk;
            chunk.load(rows + row * PITCH + column);
            if (warp_top() + row < LENGTH && left + column < SIZE) {
                chunk.store(to.at(sequence, warp_top() + row, head) + left + column);
            }
        }
    }
};

// A value for each of a warp's tokens and each token of a tile, as `multiply_add` deals them out.
typedef float Pairs[TILE / 8][4];
#define EACH_PAIR(first)                                             \
    UNROLL for (int n = 0; n < TILE / 8; ++n)                        \
    UNROLL for (int e = 0; e < 4; ++e)                               \
    if (const int half = e / 2, other = first + 8 * n + lane() % 4 * 2 + e % 2; true)

// pairs = own · otherᵀ
INLINE void compare(Pairs& pairs, const T* own, const T* other) {
    EACH_PAIR(0) pairs[n][e] = 0;
    UNROLL for (int depth = 0; depth < PADDED_SIZE; depth += 16) {
        u32 a[4], b[4];
        load_matrices<false>(a, own + lane() % 16 * PITCH + depth + lane() / 16 * 8);
        UNROLL for (int n = 0; n < TILE / 8; n += 2) {
            const int row = 8 * n + lane() % 8 + lane() / 16 * 8;
            load_matrices<false>(b, other + row * PITCH + depth + lane() / 8 % 2 * 8);
            multiply_add(pairs[n], a, b[0], b[1]);
            multiply_add(pairs[n + 1], a, b[2], b[3]);
        }
    }
}

// sums += pairs · other
template <int N> INLINE void accumulate(float (&sums)[N][4], const Pairs& pairs, const T* other) {
    UNROLL for (int k = 0; k < TILE / 8; k += 2) {
        u32 a[4], b[4];
        UNROLL for (int w = 0; w < 4; ++w) a[w] = Format<T>::template word<4>(pairs[k + w / 2], w % 2);
        UNROLL for (int n = 0; n < N; n += 2) {
            load_matrices<true>(b, other + (8 * k + lane() % 16) * PITCH + 8 * n + lane() / 16 * 8);
            multiply_add(sums[n], a, b[0], b[1]);
            multiply_add(sums[n + 1], a, b[2], b[3]);
        }
    }
}

// Visits `count` tiles, each once it and the block's own rows have arrived. The first has been asked for.
template <class Fetch, class Visit> INLINE void each_tile(int count, Fetch fetch, Visit visit) {
    _Pragma("unroll 1") for (int tile = 0; tile < count; ++tile) {
        finish_copies();
        __syncthreads();  // This tile has arrived, and the one before it has been read.
        if (STAGES > 1 && tile + 1 < count) fetch(tile + 1, (tile + 1) % STAGES);
        visit(tile, tile % STAGES);
        if (STAGES == 1 && tile + 1 < count) {
            __syncthreads();  // This tile has been read.
            fetch(tile + 1, 0);
        }
    }
}

// Folds a value from each of the four lanes that share a token.
template <class Fold> INLINE float across_token(float x, Fold fold) {
    x = fold(x, __shfl_xor_sync(~0u, x, 1));
    return fold(x, __shfl_xor_sync(~0u, x, 2));
}

INLINE float token_sum(float x) {
    return across_token(x, [](float a, float b) { return a + b; });
}

// tanh(product · SCALE / CAP). The hardware's own tanh is too coarse once it is multiplied by CAP.
INLINE float squashed(float product) {
    constexpr float FACTOR = CAP > 0 ? 2 * LOG2_E * SCALE / CAP : 0;
    return 1 - 2 * quick_reciprocal(1 + quick_exp2(product * FACTOR));
}

// What soft-capping multiplies a score's gradient by.
INLINE float cap_slope(float product) { return CAP > 0 ? 1 - squashed(product) * squashed(product) : 1; }

// The masks, the bias and the dropout of one sequence.
struct Masks {
    const T* bias;
    const i64* positions;
    i64 random_key, first_draw;

    INLINE Masks(int sequence, const T* biases, const i64* all_positions, const i64* key, const i64* first)
        : bias(biases + sequence * BIAS_SEQUENCE_STRIDE), positions(all_positions + sequence * i64(QUERIES)) {
        if (!HAS_DROPOUT) return;
        random_key = load<true>(key);
        first_draw = u64(load<true>(first) + sequence) * HEADS * QUERIES * KEYS;
    }

    // How far back a causal query sees.
    INLINE int reach(int query) const {
        if (!HAS_DOCUMENTS || query >= QUERIES) return WINDOW - 1;
        return min(u64(load<true>(positions + query)), u64(WINDOW - 1));
    }

    INLINE int first_key(int query) const { return max(query - reach(query), 0); }

    INLINE float score(float product, int head, int query, int key) const {
        const bool exists = (QUERIES % ROWS + QUERIES % TILE == 0 || query < QUERIES) &&
                            (KEYS % ROWS + KEYS % TILE == 0 || key < KEYS);
        const bool is_seen = exists && (!IS_CAUSAL || u32(query - key) <= u32(reach(query)));
        const T* at = bias + head * BIAS_HEAD_STRIDE + query * BIAS_QUERY_STRIDE + key;
        const float added = HAS_BIAS && exists ? __fmul_rn(load<true>(at), LOG2_E) : 0;
        if (!is_seen) return -INFINITE;
        return CAP > 0 ? fmaf(squashed(product), CAP * LOG2_E, added) : fmaf(product, SCALE * LOG2_E, added);
    }

    // What dropout multiplies a weight by.
    INLINE float gain(int head, int query, int key) const {
        if (!HAS_DROPOUT) return 1;
        return uniform(random_key, first_draw + (i64(head) * QUERIES + query) * KEYS + key) >= RATE ? GAIN : 0;
    }
};

// Calls `visit(first_key, keys, values)` for the tiles that a block's queries see any of.
template <class Share, class Visit>
INLINE void each_key_tile(const Share& share, const Masks& masks, K k, V v, Visit visit) {
    // A bias's gradient is written for hidden keys too.
    constexpr bool SKIPS = IS_CAUSAL && !HAS_BIAS_GRADIENT;
    const int start = SKIPS ? masks.first_key(share.top) / TILE * TILE : 0;
    const int end = SKIPS ? min(share.top + ROWS, KEYS) : KEYS;
    const auto fetch = [&](int tile, int stage) {
        k.fetch<TILE>(other_rows(stage, 0), share.sequence, start + tile * TILE, share.head / GROUP);
        v.fetch<TILE>(other_rows(stage, 1), share.sequence, start + tile * TILE, share.head / GROUP);
    };
    fetch(0, 0);
    each_tile((end - start + TILE - 1) / TILE, fetch, [&](int tile, int stage) {
        if (!share.is_idle()) visit(start + tile * TILE, other_rows(stage, 0), other_rows(stage, 1));
    });
}

#define INPUTS Q q, K k, V v, const T* bias, const float* sinks, const i64* positions, const i64* random_key, const i64* first_sequence
