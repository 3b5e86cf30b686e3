// What every kernel starts with: the element types, and vectors of them.
// It includes no header, so NVRTC alone can compile it.

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)

typedef signed char i8;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;

// The first statement of every kernel. From sm_90 on, a kernel's blocks start while the previous one
// ends, and wait here for its results. The compiler may move a read-only load above the wait, but not
// above a branch on the clock, which is never taken. No kernel lets the next start before it exits,
// since that one may be a library's, and some of those have read their inputs too early.
#if __CUDA_ARCH__ >= 900
#define AWAIT_INPUTS                                                                         \
    {                                                                                        \
        i64 now;                                                                             \
        asm volatile("griddepcontrol.wait; mov.u64 %0, %%clock64;" : "=l"(now)::"memory");   \
        if (now < 0) return;                                                                 \
    }
#else
#define AWAIT_INPUTS
#endif

// A storage format only. It is the upper half of a float.
struct bf16 {
    unsigned short bits;
};

// Two floats as two bf16s, `low` first in memory. Ties go to even.
INLINE u32 round_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    const auto half = [](float x) {
        const u32 bits = __float_as_uint(x);
        return x != x ? 0x7fffu : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return half(low) | half(high) << 16;
#endif
}

// For each type in memory: the type that arithmetic is done in, and how values lie in 32-bit words.
template <class T> struct Format;

template <> struct Format<float> {
    typedef float Wide;
    static INLINE float get(const u32* words, int i) { return __uint_as_float(words[i]); }
    template <int N> static INLINE u32 word(const float* x, int w) { return __float_as_uint(x[w]); }
};

template <> struct Format<bf16> {
    typedef float Wide;
    static INLINE float get(const u32* words, int i) {
        return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
    }
    template <int N> static INLINE u32 word(const float* x, int w) {
        return round_pair(x[2 * w], x[N > 1 ? 2 * w + 1 : 0]);
    }
};

template <> struct Format<i8> {
    typedef float Wide;
    static INLINE float get(const u32* words, int i) { return i8(words[i / 4] >> i % 4 * 8); }
    template <int N> static INLINE u32 word(const float* x, int w) {
        u32 word = 0;
        UNROLL for (int i = 0; i < 4 && i < N; ++i) word |= (int(x[4 * w + i]) & 0xffu) << 8 * i;
        return word;
    }
};

template <> struct Format<i64> {
    typedef i64 Wide;
    static INLINE i64 get(const u32* words, int i) {
        return words[2 * i] | u64(words[2 * i + 1]) << 32;
    }
    template <int N> static INLINE u32 word(const i64* x, int w) {
        return u64(x[w / 2]) >> w % 2 * 32;
    }
};

template <> struct Format<bool> {
    typedef bool Wide;
    static INLINE bool get(const u32* words, int i) { return words[i / 4] >> i % 4 * 8 & 0xff; }
    template <int N> static INLINE u32 word(const bool* x, int w) {
        u32 word = 0;
        UNROLL for (int i = 0; i < 4 && i < N; ++i) word |= u32(x[4 * w + i]) << 8 * i;
        return word;
    }
};

template <class T> using Wide = typename Format<T>::Wide;

// N neighbouring values, kept in registers as they lie in memory and moved 16 bytes at a time.
// N is a power of two, and addresses are aligned to the smaller of 16 and the whole size.
template <class T, int N> struct Pack {
    static constexpr int BYTES = N * sizeof(T), WORDS = (BYTES + 3) / 4;
    u32 words[WORDS];

    INLINE Wide<T> operator[](int i) const { return Format<T>::get(words, i); }

    // UNCHANGING promises that the kernel does not write there, so the load may move past stores.
    template <bool UNCHANGING = false> INLINE void load(const T* from) {
        const auto read = [](const auto* p) { return UNCHANGING ? __ldg(p) : *p; };
        if constexpr (BYTES >= 16) {
            UNROLL for (int w = 0; w < WORDS; w += 4) {
                const uint4 x = read((const uint4*)from + w / 4);
                words[w] = x.x, words[w + 1] = x.y, words[w + 2] = x.z, words[w + 3] = x.w;
            }
        } else if constexpr (BYTES == 8) {
            const uint2 x = read((const uint2*)from);
            words[0] = x.x, words[1] = x.y;
        } else if constexpr (BYTES == 4) {
            words[0] = read((const u32*)from);
        } else if constexpr (BYTES == 2) {
            words[0] = read((const unsigned short*)from);
        } else {
            words[0] = read((const unsigned char*)from);
        }
    }

    INLINE void store(T* to) const {
        if constexpr (BYTES >= 16) {
            UNROLL for (int w = 0; w < WORDS; w += 4) {
                ((uint4*)to)[w / 4] =
                    make_uint4(words[w], words[w + 1], words[w + 2], words[w + 3]);
            }
        } else if constexpr (BYTES == 8) {
            *(uint2*)to = make_uint2(words[0], words[1]);
        } else if constexpr (BYTES == 4) {
            *(u32*)to = words[0];
        } else if constexpr (BYTES == 2) {
            *(unsigned short*)to = words[0];
        } else {
            *(unsigned char*)to = words[0];
        }
    }
};

template <bool UNCHANGING = false, class T> INLINE Wide<T> load(const T* from) {
    Pack<T, 1> pack;
    pack.template load<UNCHANGING>(from);
    return pack[0];
}

// Writes N values, or with ADD adds them to what is there.
template <bool ADD, int N, class T> INLINE void store(T* to, const Wide<T>* values) {
    Pack<T, N> pack;
    Wide<T> sums[N];
    if constexpr (ADD) pack.load(to);
    UNROLL for (int i = 0; i < N; ++i) sums[i] = ADD ? pack[i] + values[i] : values[i];
    UNROLL for (int w = 0; w < pack.WORDS; ++w) {
        pack.words[w] = Format<T>::template word<N>(sums, w);
    }
    pack.store(to);
}

template <bool ADD, class T> INLINE void store(T* to, Wide<T> value) { store<ADD, 1>(to, &value); }

// The row that `index` names, counting negative ones from the end; `rows` if there is none.
INLINE i64 row_at(i64 index, i64 rows) {
    const i64 row = index < 0 ? index + rows : index;
    return 0 <= row && row < rows ? row : rows;
}

// This thread's place in the whole launch.
INLINE u64 thread_index() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }
