// Attention's gradients. See attention.cuh. With P = exp2(score − statistic), and δ = Σ d_out · out
// for each query, the scores' gradient is P · (d_out · vᵀ − δ).
//
//   d_bias  like the bias, if HAS_BIAS_GRADIENT
//   work    [BATCH, HEADS, PADDED_QUERIES] pairs of a statistic and δ; then, if one bias serves all
//           sequences, the gradient from each
//
// Launch: `query_gradients` as `attend`; `key_gradients` with a block for each part of each ROWS
//         keys of each of their heads; and, if need be, `sum_bias_gradients`. Where one block
//         OWNS_ALL_KEYS of a head, `key_gradients` does the work of `query_gradients` too.
// Cost:   five products then. Otherwise seven, in exchange for no atomics.

#define PARAMETERS \
    INPUTS, Out out, const float* statistics, DOut d_out, DQ d_q, DK d_k, DV d_v, T* d_bias, float2* work

constexpr i64 BIAS_ELEMENTS = i64(HEADS) * QUERIES * KEYS;

INLINE float2* query_sums(float2* work, int sequence, int head) {
    return work + (i64(sequence) * HEADS + head) * PADDED_QUERIES;
}

INLINE T* bias_gradients(float2* work) { return (T*)query_sums(work, BATCH, 0); }

// A query's statistic and δ. Four neighbouring lanes work them out together.
INLINE float2 sums_of_query(Out out, const float* statistics, DOut d_out, int sequence, int head, int query) {
    query = min(query, QUERIES - 1);
    const float statistic = load<true>(statistics + (i64(sequence) * HEADS + head) * QUERIES + query);
    float delta = 0;
    UNROLL for (int done = 0; done < SIZE; done += 32) {
        if (const int column = done + lane() % 4 * 8; column < SIZE) {
            Pack<T, 8> values, gradients;
            values.load<true>(out.at(sequence, query, head) + column);
            gradients.load<true>(d_out.at(sequence, query, head) + column);
            UNROLL for (int i = 0; i < 8; ++i) delta += values[i] * gradients[i];
        }
    }
    return {statistic, token_sum(delta)};
}

INLINE void store_score_gradient(T* d_bias, float2* work, int sequence, int head, int query, int key, float x) {
    T* const d_scores = (SHARES_BIAS ? bias_gradients(work) : d_bias) + sequence * BIAS_ELEMENTS;
    if (query < QUERIES && key < KEYS) store<false>(d_scores + (i64(head) * QUERIES + query) * KEYS + key, x);
}

#if !OWNS_ALL_KEYS
KERNEL(THREADS) query_gradients(PARAMETERS) {
    AWAIT_INPUTS
    const Share<QUERIES, HEADS, QUERY_PARTS> share;
    const int sequence = share.sequence, head = share.head;
    const Masks masks(sequence, bias, positions, random_key, first_sequence);
    q.fetch<ROWS>(own_rows(0), sequence, share.top, head);
    d_out.fetch<ROWS>(own_rows(1), sequence, share.top, head);

    float statistic[2], delta[2];
    UNROLL for (int half = 0; half < 2; ++half) {
        const float2 both = sums_of_query(out, statistics, d_out, sequence, head, share.token(half));
        statistic[half] = both.x, delta[half] = both.y;
        if (share.speaks_for_token()) query_sums(work, sequence, head)[share.token(half)] = both;
    }

    float sums[share.WIDTH / 8][4] = {};
    each_key_tile(share, masks, k, v, [&](int first, const T* keys, const T* values) {
        Pairs products, gradients;
        compare(products, warp_rows(0), keys);
        compare(gradients, warp_rows(1), values);
        EACH_PAIR(first) {
            const int query = share.token(half);
            const float weight = quick_exp2(masks.score(products[n][e], head, query, other) - statistic[half]);
            const float d_score = weight * (gradients[n][e] * masks.gain(head, query, other) - delta[half]);
            if (HAS_BIAS_GRADIENT && share.left == 0) {
                store_score_gradient(d_bias, work, sequence, head, query, other, d_score);
            }
            gradients[n][e] = d_score * cap_slope(products[n][e]);
        }
        accumulate(sums, gradients, keys + share.left);
    });
    share.write(d_q, sums, {SCALE, SCALE});
}
#endif

// The gradients of the scores of all keys and a tile of queries, with a row for each key.
constexpr int SCORE_PITCH = TILE + 8;
INLINE T* score_rows() { return own_rows(2); }

// Writes d_q = d_scores · k for a tile of queries. Warps take its squares of 16 in turn.
INLINE void write_query_gradients(DQ d_q, int sequence, int head, int first) {
    constexpr int ACROSS = PADDED_SIZE / 16;
    _Pragma("unroll 1") for (int square = threadIdx.x / 32; square < TILE / 16 * ACROSS; square += THREADS / 32) {
        const int top = square / ACROSS * 16, left = square % ACROSS * 16;
        float sums[2][4] = {};
        UNROLL for (int key = 0; key < KEYS; key += 16) {
            u32 a[4], b[4];
            const int row = key + lane() % 8 + lane() / 16 * 8;
            load_matrices<true>(a, score_rows() + row * SCORE_PITCH + top + lane() / 8 % 2 * 8);
            load_matrices<true>(b, own_rows(0) + (key + lane() % 16) * PITCH + left + lane() / 16 * 8);
            multiply_add(sums[0], a, b[0], b[1]);
            multiply_add(sums[1], a, b[2], b[3]);
        }
        UNROLL for (int n = 0; n < 2; ++n) UNROLL for (int half = 0; half < 2; ++half) {
            const int query = first + top + lane() / 4 + 8 * half, column = left + 8 * n + lane() % 4 * 2;
            const float pair[] = {sums[n][2 * half] * SCALE, sums[n][2 * half + 1] * SCALE};
            if (query < QUERIES && column < SIZE) store<false, 2>(d_q.at(sequence, query, head) + column, pair);
        }
    }
}

// How many tiles of queries, from the one at `start`, see any key before `end`. The first key that a
// query sees never lies before that of an earlier query.
INLINE int tiles_that_see(const Masks& masks, int start, int end) {
    int least = 1, most = (QUERIES - start + TILE - 1) / TILE;
    if (OWNS_ALL_KEYS || (!HAS_DOCUMENTS && WINDOW >= KEYS)) return most;
    while (least < most) {
        const int middle = (least + most) / 2;
        if (masks.first_key(start + middle * TILE) < end) least = middle + 1;
        else most = middle;
    }
    return least;
}

KERNEL(THREADS, RESIDENTS) key_gradients(PARAMETERS) {
    AWAIT_INPUTS
    const Share<KEYS, KV_HEADS, KEY_PARTS> share;
    const int sequence = share.sequence;
    const Masks masks(sequence, bias, positions, random_key, first_sequence);
    k.fetch<ROWS>(own_rows(0), sequence, share.top, share.head);
    v.fetch<ROWS>(own_rows(1), sequence, share.top, share.head);

    const int start = IS_CAUSAL ? share.top : 0, tiles = tiles_that_see(masks, start, share.top + ROWS);
    const auto head_of = [&](int tile) { return share.head * GROUP + (GROUP > 1 ? tile / tiles : 0); };
    const auto first_of = [&](int tile) { return start + (GROUP > 1 ? tile % tiles : tile) * TILE; };
    const auto fetch = [&](int tile, int stage) {
        q.fetch<TILE>(other_rows(stage, 0), sequence, first_of(tile), head_of(tile));
        d_out.fetch<TILE>(other_rows(stage, 1), sequence, first_of(tile), head_of(tile));
    };
    float key_sums[share.WIDTH / 8][4] = {}, value_sums[share.WIDTH / 8][4] = {};
    fetch(0, 0);
    if (OWNS_ALL_KEYS) for (int head = share.head * GROUP; head < (share.head + 1) * GROUP; ++head) {
        _Pragma("unroll 4") for (int query = threadIdx.x / 4; query < PADDED_QUERIES; query += THREADS / 4) {
            const float2 both = sums_of_query(out, statistics, d_out, sequence, head, query);
            if (lane() % 4 == 0) query_sums(work, sequence, head)[query] = both;
        }
    }
    each_tile(GROUP * tiles, fetch, [&](int tile, int stage) {
        if (!OWNS_ALL_KEYS && share.is_idle()) return;
        const int head = head_of(tile), first = first_of(tile);
        const T *queries = other_rows(stage, 0), *d_outs = other_rows(stage, 1);
        Pairs weights, gradients;
        compare(weights, warp_rows(0), queries);
        compare(gradients, warp_rows(1), d_outs);
        EACH_PAIR(first) {
            Pack<float, 4> neighbours;
            neighbours.load<!OWNS_ALL_KEYS>(&query_sums(work, sequence, head)[other - e % 2].x);
            const float statistic = neighbours[e % 2 * 2], delta = neighbours[e % 2 * 2 + 1];
            const float weight = quick_exp2(masks.score(weights[n][e], head, other, share.token(half)) - statistic);
            const float gain = masks.gain(head, other, share.token(half));
            const float d_score = weight * (gradients[n][e] * gain - delta);
            if (HAS_BIAS_GRADIENT && OWNS_ALL_KEYS) {
                store_score_gradient(d_bias, work, sequence, head, other, share.token(half), d_score);
            }
            gradients[n][e] = d_score * cap_slope(weights[n][e]);
            weights[n][e] = weight * gain;
        }
        accumulate(value_sums, weights, d_outs + share.left);
        accumulate(key_sums, gradients, queries + share.left);
        if (!OWNS_ALL_KEYS) return;

        EACH_PAIR(first) {
            T* const row = score_rows() + share.token(half) * SCORE_PITCH;
            if (e % 2 == 0) store<false, 2>(row + other - first, &gradients[n][e]);
        }
        __syncthreads();  // Every key's gradients are there.
        write_query_gradients(d_q, sequence, head, first);
    });
    if (OWNS_ALL_KEYS) __syncthreads();  // The keys have been read.
    share.write(d_k, key_sums, {SCALE, SCALE});
    share.write(d_v, value_sums, {1, 1});
}

// A block for each 32 elements of the bias, whose sequences its SUMMING_WARPS take in turn.
KERNEL(32 * SUMMING_WARPS) sum_bias_gradients(PARAMETERS) {
    AWAIT_INPUTS
    __shared__ float shares[SUMMING_WARPS][32];
    const i64 element = i64(blockIdx.x) * 32 + lane();
    const T* from = bias_gradients(work) + min(element, BIAS_ELEMENTS - 1);
    float sum = 0;
    _Pragma("unroll 16") for (int sequence = threadIdx.x / 32; sequence < BATCH; sequence += SUMMING_WARPS) {
        sum += load<true>(from + sequence * BIAS_ELEMENTS);
    }
    shares[threadIdx.x / 32][lane()] = sum;
    __syncthreads();  // Each warp's share is there.
    if (threadIdx.x >= 32 || element >= BIAS_ELEMENTS) return;
    UNROLL for (int warp = 1; warp < SUMMING_WARPS; ++warp) sum += shares[warp][lane()];
    store<false>(d_bias + element, sum);
}
