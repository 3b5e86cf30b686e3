// A convolution in which each channel has a filter of its own, in any of its three directions.
// Defined by Convolution.
//
//   input   [BATCH, Down::POSITIONS, Across::POSITIONS, CHANNELS]
//   filter  [CHANNELS, Down::TAPS, Across::TAPS]
//   output  [BATCH, Down::PLACES, Across::PLACES, CHANNELS]
//   work    the filter as f32 [taps, CHANNELS]; or, for its gradient, [GROUPS, taps, CHANNELS]
//
// A thread takes WIDTH channels of a *patch* of the output, or of the input if that is the result.
// It holds the patch and the filter in registers, and reads each pixel that they meet once.
//
// Launch: `arrange_filter` and `convolve`, or `correlate` and `sum_groups`. A block is LANES threads
//         along the channels, for each of WORKERS patches.
// Cost:   memory-bound with 3 × 3 taps, and bound by arithmetic with 7 × 7.

template <int POSITIONS_, int PLACES_, int TAPS_, int STRIDE, int DILATION, int PADDING, int PATCH_> struct Slide {
    static constexpr int TAPS = TAPS_, PATCH = PATCH_, REACH = (TAPS - 1) * DILATION;
    // The lengths of the image that patches are cut from, and of the one that they meet.
    static constexpr int HELD = SPREADS ? POSITIONS_ : PLACES_, MET = SPREADS ? PLACES_ : POSITIONS_;
    static constexpr int PATCHES = (HELD + PATCH - 1) / PATCH;
    static_assert(!SPREADS || PATCH % STRIDE == 0, "all patches must lie alike among the windows");
    // The pixels that the first patch can meet.
    static constexpr int FIRST = SPREADS ? (PADDING - REACH) / STRIDE : -PADDING;
    static constexpr int LAST = SPREADS ? (PATCH - 1 + PADDING) / STRIDE : (PATCH - 1) * STRIDE + REACH - PADDING;

    static INLINE int met_start(int patch) { return patch * (SPREADS ? PATCH / STRIDE : PATCH * STRIDE); }

    // The tap by which a patch's pixel `held` meets `met`, or −1.
    static constexpr INLINE int tap(int held, int met) {
        const int distance = (SPREADS ? held - met * STRIDE : met - held * STRIDE) + PADDING;
        return distance >= 0 && distance <= REACH && distance % DILATION == 0 ? distance / DILATION : -1;
    }
};

typedef DOWN Down;
typedef ACROSS Across;
constexpr int TAPS = Down::TAPS * Across::TAPS, THREADS = LANES * WORKERS;
constexpr int TILES = (CHANNELS / WIDTH + LANES - 1) / LANES;
constexpr u32 PATCHES = BATCH * Down::PATCHES * Across::PATCHES;

#define EACH_CHANNEL UNROLL for (int i = 0; i < WIDTH; ++i)

INLINE int own_channel() { return (blockIdx.x % TILES * LANES + threadIdx.x % LANES) * WIDTH; }
INLINE u32 own_worker() { return blockIdx.x / TILES * WORKERS + threadIdx.x / LANES; }

struct Patch {
    int image, down, across;
    float values[Down::PATCH][Across::PATCH][WIDTH] = {};

    INLINE explicit Patch(u32 index)
        : image(index / (Down::PATCHES * Across::PATCHES)),
          down(index / Across::PATCHES % Down::PATCHES),
          across(index % Across::PATCHES) {}

    // Calls `visit(values, address)` for each of the patch's pixels that lies within `held`.
    template <class Visit> INLINE void each_pixel(T* held, Visit visit) {
        const int top = down * Down::PATCH, left = across * Across::PATCH;
        held += ((i64(image) * Down::HELD + top) * Across::HELD + left) * CHANNELS + own_channel();
        UNROLL for (int y = 0; y < Down::PATCH; ++y) UNROLL for (int x = 0; x < Across::PATCH; ++x) {
            const bool is_within = (Down::HELD % Down::PATCH == 0 || top + y < Down::HELD) &&
                                   (Across::HELD % Across::PATCH == 0 || left + x < Across::HELD);
            if (is_within) visit(values[y][x], held + i64(y * Across::HELD + x) * CHANNELS);
        }
    }

    // Calls `visit(values, tap, pixel)` wherever a tap joins a pixel of the patch to one of `met`.
    template <class Visit> INLINE void each_meeting(const T* met, Visit visit) {
        const int top = Down::met_start(down), left = Across::met_start(across);
        met += ((i64(image) * Down::MET + top) * Across::MET + left) * CHANNELS + own_channel();
        UNROLL for (int row = Down::FIRST; row <= Down::LAST; ++row) {
            Pack<T, WIDTH> pixels[Across::LAST - Across::FIRST + 1] = {};
            UNROLL for (int column = Across::FIRST; column <= Across::LAST; ++column) {
                if (u32(top + row) >= Down::MET || u32(left + column) >= Across::MET) continue;
                pixels[column - Across::FIRST].load<true>(met + i64(row * Across::MET + column) * CHANNELS);
            }
            UNROLL for (int y = 0; y < Down::PATCH; ++y) if (Down::tap(y, row) >= 0)
            UNROLL for (int column = Across::FIRST; column <= Across::LAST; ++column)
            UNROLL for (int x = 0; x < Across::PATCH; ++x) if (Across::tap(x, column) >= 0) {
                const int tap = Down::tap(y, row) * Across::TAPS + Across::tap(x, column);
                visit(values[y][x], tap, pixels[column - Across::FIRST]);
            }
        }
    }
};

#if GIVES_FILTER

// Each block leaves the sums of its workers, which take patches in turn.
KERNEL(THREADS) correlate(const T* input, T*, T* output, float* work) {
    AWAIT_INPUTS
    float sums[TAPS][WIDTH] = {};
    _Pragma("unroll 1")
    for (u32 index = own_worker(); index < PATCHES && own_channel() < CHANNELS; index += GROUPS * WORKERS) {
        Patch patch(index);
        patch.each_pixel(output, [](float* values, const T* from) {
            Pack<T, WIDTH> pixel;
            pixel.load<true>(from);
            EACH_CHANNEL values[i] = pixel[i];
        });
        patch.each_meeting(input, [&](const float* values, int tap, Pack<T, WIDTH> pixel) {
            EACH_CHANNEL sums[tap][i] += values[i] * pixel[i];
        });
    }

    __shared__ __align__(16) float shares[Across::TAPS][WORKERS][LANES * WIDTH];
    const int left = blockIdx.x % TILES * LANES * WIDTH;
    UNROLL for (int first = 0; first < TAPS; first += Across::TAPS) {
        __syncthreads();  // The row of taps before has been read.
        UNROLL for (int tap = 0; tap < Across::TAPS; ++tap) {
            store<false, WIDTH>(&shares[tap][threadIdx.x / LANES][threadIdx.x % LANES * WIDTH], sums[first + tap]);
        }
        __syncthreads();  // This one has been written.
        for (int at = threadIdx.x; at < Across::TAPS * LANES * WIDTH; at += THREADS) {
            const int tap = at / (LANES * WIDTH), channel = at % (LANES * WIDTH);
            float sum = 0;
            UNROLL for (int worker = 0; worker < WORKERS; ++worker) sum += shares[tap][worker][channel];
            if (left + channel < CHANNELS) {
                work[(i64(blockIdx.x / TILES) * TAPS + first + tap) * CHANNELS + left + channel] = sum;
            }
        }
    }
}

// Eight threads for each element of the filter.
KERNEL(256) sum_groups(const T*, T* filter, const T*, const float* work) {
    AWAIT_INPUTS
    const u32 element = thread_index() / 8;
    float sum = 0;
    _Pragma("unroll 8") for (i64 group = threadIdx.x % 8; group < GROUPS; group += 8) {
        if (element < TAPS * CHANNELS) sum += load<true>(work + group * TAPS * CHANNELS + element);
    }
    UNROLL for (int distance = 4; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
    if (element < TAPS * CHANNELS && threadIdx.x % 8 == 0) {
        store<false>(filter + element % CHANNELS * TAPS + element / CHANNELS, sum);
    }
}

#else

// Puts the channels last, so that neighbouring threads read neighbouring weights.
KERNEL(256) arrange_filter(const T*, const T* filter, const T*, float* work) {
    AWAIT_INPUTS
    const u32 element = thread_index();
    if (element < TAPS * CHANNELS) work[element] = load(filter + element % CHANNELS * TAPS + element / CHANNELS);
}

KERNEL(THREADS) convolve(T* input, const T*, T* output, const float* work) {
    AWAIT_INPUTS
    if (own_worker() >= PATCHES || own_channel() >= CHANNELS) return;
    Pack<float, WIDTH> weights[TAPS];
    UNROLL for (int tap = 0; tap < TAPS; ++tap) weights[tap].load<true>(work + tap * CHANNELS + own_channel());
    Patch patch(own_worker());
    patch.each_meeting(SPREADS ? output : input, [&](float* sums, int tap, Pack<T, WIDTH> pixel) {
        EACH_CHANNEL sums[i] += weights[tap][i] * pixel[i];
    });
    patch.each_pixel(SPREADS ? input : output, [](const float* sums, T* to) { store<false, WIDTH>(to, sums); });
}

#endif
