// Attention, with a running maximum and sum for each query. See attention.cuh.
//
//   statistics  [batch, HEADS, QUERIES]
//
// Launch: a block for each part of each ROWS queries of each head.
KERNEL(THREADS) attend(INPUTS, Out out, float* statistics) {
    AWAIT_INPUTS
    const Share<QUERIES, HEADS, QUERY_PARTS> share;
    const Masks masks(share.sequence, bias, positions, random_key, first_sequence);
    q.fetch<ROWS>(own_rows(0), share.sequence, share.top, share.head);

    // The peaks start finite, so that hidden scores give weights of zero rather than NaN.
    float sums[share.WIDTH / 8][4] = {}, peaks[] = {-3.4028235e38f, -3.4028235e38f}, totals[2] = {};
    each_key_tile(share, masks, k, v, [&](int first, const T* keys, const T* values) {
        Pairs pairs;
        compare(pairs, warp_rows(0), keys);
        float highest[] = {peaks[0], peaks[1]};
        EACH_PAIR(first) {
            pairs[n][e] = masks.score(pairs[n][e], share.head, share.token(half), other);
            highest[half] = fmaxf(highest[half], pairs[n][e]);
        }
        UNROLL for (int half = 0; half < 2; ++half) {
            const float peak = across_token(highest[half], [](float a, float b) { return fmaxf(a, b); });
            const float decay = quick_exp2(peaks[half] - peak);
            peaks[half] = peak;
            totals[half] *= decay;
            UNROLL for (auto& sum : sums) sum[2 * half] *= decay, sum[2 * half + 1] *= decay;
        }
        EACH_PAIR(first) {
            const float weight = quick_exp2(pairs[n][e] - peaks[half]);
            totals[half] += weight;
            pairs[n][e] = weight * masks.gain(share.head, share.token(half), other);
        }
        accumulate(sums, pairs, values + share.left);
    });

    float factors[2];
    UNROLL for (int half = 0; half < 2; ++half) {
        float total = token_sum(totals[half]);
        if (HAS_SINKS) total += quick_exp2(load<true>(sinks + share.head) * LOG2_E - peaks[half]);
        factors[half] = total == 0 ? 0 : 1 / total;
        if (share.speaks_for_token() && share.token(half) < QUERIES) {
            const i64 at = (i64(share.sequence) * HEADS + share.head) * QUERIES + share.token(half);
            statistics[at] = total == 0 ? INFINITE : peaks[half] + log2f(total);
        }
    }
    share.write(out, sums, factors);
}
