// A pool over channels-last images. Defined by Op::Pool.
//
//   input    [IMAGES, positions or (if SPREADS) places, CHUNKS * WIDTH]
//   winners  [IMAGES, places, CHUNKS * WIDTH]    read only if PICKS
//   out      [IMAGES, places or (if SPREADS) positions, CHUNKS * WIDTH]
//
// Launch: a thread for each WIDTH channels of `out`, which takes its taps in order.
// Cost:   memory-bound, since neighbouring windows find their shared values in the cache.
template <int POSITIONS, int PLACES, int TAP_COUNT, int STRIDE, int DILATION, int PADDING>
struct Slide {
    static constexpr int TAPS = TAP_COUNT;
    // A position meets only every STRIDE-th tap of the windows that spread over it.
    static constexpr int STEP = SPREADS && DILATION == 1 ? STRIDE : 1, TRIES = (TAPS + STEP - 1) / STEP;
    static constexpr int FROM = SPREADS ? PLACES : POSITIONS, TO = SPREADS ? POSITIONS : PLACES;

    static INLINE int tap_at(int index, int attempt) { return u32(index + PADDING) % STEP + attempt * STEP; }

    // The index in `input` that `tap` joins to this index in `out`; negative if there is none.
    static INLINE int source(int index, int tap) {
        if (tap >= TAPS) return -1;
        const i64 lead = i64(tap) * DILATION - PADDING;
        const i64 start = SPREADS ? index - lead : i64(index) * STRIDE + lead;
        if (!SPREADS) return start < FROM ? start : -1;
        return start >= 0 && start % STRIDE == 0 && start / STRIDE < FROM ? start / STRIDE : -1;
    }
};

template <class Z, class Y, class X>
INLINE void pool_at(Index i, const T* input, const Winner* winners, Out* out) {
    const Index chunk = i % CHUNKS, pixel = i / CHUNKS, image = pixel / X::TO / Y::TO / Z::TO;
    const int x = pixel % X::TO, y = pixel / X::TO % Y::TO, z = pixel / X::TO / Y::TO % Z::TO;
    float results[WIDTH], best[WIDTH] = {};
    UNROLL for (int c = 0; c < WIDTH; ++c) results[c] = COMPETES ? -1 : 0;
    Pack<Winner, WIDTH> chosen;
    if (PICKS && !SPREADS) chosen.template load<true>(winners + u64(i) * WIDTH);
    _Pragma("unroll 9") for (int n = 0; n < Z::TRIES * Y::TRIES * X::TRIES; ++n) {
        const int tap_z = Z::tap_at(z, n / X::TRIES / Y::TRIES);
        const int tap_y = Y::tap_at(y, n / X::TRIES % Y::TRIES), tap_x = X::tap_at(x, n % X::TRIES);
        const int tap = (tap_z * Y::TAPS + tap_y) * X::TAPS + tap_x;
        const int from_z = Z::source(z, tap_z), from_y = Y::source(y, tap_y), from_x = X::source(x, tap_x);
        if (from_z < 0 || from_y < 0 || from_x < 0) continue;
        const u64 row = ((u64(image) * Z::FROM + from_z) * Y::FROM + from_y) * X::FROM + from_x;
        const u64 at = (row * CHUNKS + chunk) * WIDTH;
        Pack<T, WIDTH> values;
        values.template load<true>(input + at);
        if (PICKS && SPREADS) chosen.template load<true>(winners + at);
        UNROLL for (int c = 0; c < WIDTH; ++c) {
            const float value = values[c];
            if (!COMPETES) {
                results[c] += !PICKS || chosen[c] == tap ? value : 0;
            } else if (results[c] < 0 || (!(value <= best[c]) && best[c] == best[c])) {
                results[c] = tap, best[c] = value;
            }
        }
    }
    store<false, WIDTH>(out + u64(i) * WIDTH, results);
}

KERNEL(THREADS) pool(const T* input, const Winner* winners, Out* out) {
    AWAIT_INPUTS
    if (thread_index() < COUNT) pool_at<SLIDES>(thread_index(), input, winners, out);
}
